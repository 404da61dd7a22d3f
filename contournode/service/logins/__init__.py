"""Who may use the status page: local accounts, the hospital's directory, and sessions."""
