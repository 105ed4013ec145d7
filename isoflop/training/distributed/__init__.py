"""Several devices and several hosts: sharding, exchanges, and stopping together."""
