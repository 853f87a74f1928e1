"""Every use of torch's private Python names that a real run needs. Check these files at each torch release."""
