"""What every solver shares: the protocol, the growth of its sizes, and the rules for its error."""
