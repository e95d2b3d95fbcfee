"""`python -m fumehood`."""

from fumehood.runtime.cli import main

if __name__ == "__main__":
    main()
