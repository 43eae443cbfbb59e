"""What stock DFLASH needs on the CPU platform under this version alone."""
