"""A chain's verdicts, in the forms that the sandbox, the proxy and the judge need."""
