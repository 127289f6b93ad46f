"""What an operator does: policy versions, approvals, overrides and the kill switch."""
