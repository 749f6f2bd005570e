"""One module per accounting rule. Each registers an `Accountant` subclass in `ACCOUNTANTS`."""
