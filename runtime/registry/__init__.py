"""Installing and updating skills and plugins."""
