"""Other frameworks' agents under the gate. Each needs its extra, and the core imports none."""
