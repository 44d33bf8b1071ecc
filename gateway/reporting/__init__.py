"""What a tenant's backend and the operator's tools are told of calls."""
