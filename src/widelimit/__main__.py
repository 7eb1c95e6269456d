"""`python -m widelimit`."""

from widelimit.cli.app import main

main()
