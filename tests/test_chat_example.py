"""Runs the first example of docs/language-models.md: `tox -e ecosystem`."""

import pytest
from test_language_models import extract_code_blocks

pytestmark = [pytest.mark.ecosystem, pytest.mark.hub]


def test_chat_example_samples_and_streams_on_opweld(capsys):
    from transformers import set_seed  # noqa: PLC0415 (only that environment has it)

    set_seed(0)
    namespace = {}
    exec(extract_code_blocks("python")[0], namespace)
    with namespace["route"] as route:
        assert [decision.engine for decision in route.decisions] == ["opweld"]
    generated_tokens = namespace["tokens"][0, namespace["inputs"]["input_ids"].shape[1] :]
    text = namespace["tokenizer"].decode(generated_tokens, skip_special_tokens=True)
    assert "Paris" in text
    assert capsys.readouterr().out.endswith(f"{text}\n")
