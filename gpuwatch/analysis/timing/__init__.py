"""From stack samples to the ledger, which says where each GPU's time went."""
