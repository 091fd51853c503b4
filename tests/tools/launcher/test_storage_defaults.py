"""`chiasm serve` must not begin to keep prompts that nobody has asked it to keep."""

import pytest

from tests.support.processes import Serve

pytestmark = [pytest.mark.engine, pytest.mark.slow]


@pytest.mark.parametrize("is_named", [False, True])
def test_a_response_is_stored_by_default_only_in_storage_that_was_named(tiny, tmp_path, is_named):
    variables = {"XDG_DATA_HOME": str(tmp_path)}
    variables |= {"CHIASM_DATA_DIR": str(tmp_path / "chiasm")} if is_named else {}
    with Serve(tiny("smolvlm"), env=variables, max_model_len=512) as serve:

        def create(**more):
            body = {"input": "Hello", "max_output_tokens": 1} | more
            return serve.wait_ready().http.post("/v1/responses", json=body).json()

        first = create()
        assert (first["store"], create(store=True)["store"]) == (is_named, True)
        assert ("--store-by-default" in str(create(previous_response_id=first["id"]))) != is_named
        assert f"are kept in SQLite and {tmp_path}/chiasm" in serve.log
