"""Other tools' formats: ABP's policies and Claude Code's hook."""
