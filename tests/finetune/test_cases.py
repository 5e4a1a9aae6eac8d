"""Files in the shapes of public data sets are trained on as their makers meant."""

import json
from pathlib import Path

import pytest

from ringlet._finetune import data
from tests.finetune.encoded import encode, family, shown

FOLDER = Path(__file__).parents[1] / "fixtures" / "data-cases"
CASES = json.loads((FOLDER / "cases.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['file']}-{case['template']}")
def test_case(case):
    tokenizer, stops = family(case["template"])
    if words := case.get("must_refuse_with"):
        with pytest.raises(ValueError) as refusal:
            encode(data.load(str(FOLDER / case["file"])), tokenizer, stops)
        assert words in str(refusal.value).removeprefix(str(FOLDER / case["file"]))
        return
    dataset = encode(data.load(str(FOLDER / case["file"])), tokenizer, stops)
    assert len(dataset.training)
    for text, prompts, answers in shown(dataset.training, tokenizer):
        assert all(part in "".join(prompts) for part in case.get("must_be_in_prompt", ()))
        assert all(part in "".join(answers) for part in case["must_be_trained"])
        assert not any(part in "".join(answers) for part in case.get("must_not_be_trained", ()))
        assert not any(part in text for part in case.get("must_not_appear", ()))
    for part in case.get("must_validate_on", ()):
        assert [part in example.text for example in shown(dataset.validation, tokenizer)] == [True] * 6
