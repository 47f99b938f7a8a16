"""The commands that manage models and checkpoints."""


def test_model_is_created_configured_restored_and_deleted(run_lexome):
    model_flags = ["--model", "managed"]
    run_lexome("create", *model_flags, "--option", 3)
    run_lexome("checkpoint", "start", *model_flags)
    assert run_lexome("configure", "--option", 2, "--json", *model_flags)["settings"]["option"] == 2
    assert run_lexome("restore", "start", "--json", *model_flags)["settings"]["option"] == 3
    run_lexome("delete-checkpoint", "before-restore-1", *model_flags)
    assert [checkpoint["name"] for checkpoint in run_lexome("checkpoints", "--json", *model_flags)] == ["start"]
    run_lexome("delete", *model_flags, stdin="n\n", expect_failure=True)
    assert "managed" in run_lexome("models").stdout.split()
    run_lexome("delete", *model_flags, "--yes")
    assert "no model 'managed'" in run_lexome("info", *model_flags, expect_failure=True).stderr
