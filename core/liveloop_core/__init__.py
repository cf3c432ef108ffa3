"""What servers and the trainer share: config, the log, the ledger, the store and releases."""
