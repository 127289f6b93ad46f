"""With Yama at 2, only a process with CAP_SYS_PTRACE may read another."""

WRITES = {"grant": {"write.file.project": True}}, "sh", "-c", "echo made > new"


def test_the_full_tier_works_and_the_landlock_tier_is_refused_with_the_cause(either):
    ran = either.run(*WRITES)
    if either.tier == "full":
        assert (ran.returncode, ran.record["trace"]["complete"]) == (0, True), ran.stderr
    else:
        assert ran.returncode == 125 and "Yama" in ran.stderr
    assert (either.project / "new").exists() == (either.tier == "full")
