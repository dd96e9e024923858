"""Rows that are given to `nemo_rl.train` make the prompts that the same rows make from a file."""

import json
import math

import pytest

import nemo_rl
from nemo_rl.config.schema import DataConfig
from nemo_rl.data.in_memory import write_rows
from nemo_rl.data.prompts import load_prompts
from nemo_rl.errors import InputError


def tool(name):
    return {"type": "function", "function": {"name": name, "parameters": {"properties": {name: {"type": "string"}}}}}


ROWS = [
    {"prompt": [{"role": "user", "content": f"Größe {name}\u2028"}], "answer": "007", "tools": [tool(name)]}
    for name in "abc"
]


def asked(file):
    prompts, _ = load_prompts(DataConfig(train={"data_path": str(file)}))
    return [(prompt.params, prompt.data["answer"]) for prompt in prompts]


@pytest.fixture
def wanted(tmp_path):
    file = tmp_path / "rows.json"
    file.write_text(json.dumps(ROWS))
    return asked(file)


@pytest.mark.parametrize("kind", [list, tuple, iter])
def test_dicts_are_read_as_a_file_of_them_is(tmp_path, wanted, kind):
    assert asked(write_rows("data", kind(ROWS), tmp_path)) == wanted


@pytest.mark.slow
def test_a_dataset_is_read_as_it_has_been_selected_and_transformed(tmp_path, wanted):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_list(ROWS)
    assert asked(write_rows("data", dataset, tmp_path)) == wanted
    assert asked(write_rows("data", dataset.select([2, 0]).with_format("numpy"), tmp_path)) == [wanted[2], wanted[0]]
    assert asked(write_rows("data", dataset.to_iterable_dataset(), tmp_path)) == wanted
    changed = dataset.with_transform(lambda batch: batch | {"answer": ["1"] * len(batch["answer"])})
    assert [answer for _, answer in asked(write_rows("data", changed, tmp_path))] == ["1"] * 3
    with pytest.raises(InputError, match=r"data: takes .* one split of a dataset\. This is a mapping of train, test"):
        write_rows("data", dataset.train_test_split(1), tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": ["What is 2 + 2?"]}, r"data\[0\]: is a str; a row is a dict"),
        ({"data": ROWS, "validation_data": [*ROWS, {"x": math.nan}]}, r"validation_data\[3\]: 'x' holds what JSON"),
        ({"data": "rows.jsonl"}, "data: takes the rows themselves"),
        ({"data": []}, "has no rows"),
        ({"data": [*ROWS, {"question": "?"}]}, r"data-rows-given-to-train\.jsonl:4: no prompt"),
        ({"data": ROWS, "callback": 3}, "callback: must be a plain function"),
    ],
)
def test_what_cannot_be_rows_is_refused_by_name(arguments, message):
    with pytest.raises(InputError, match=message):
        nemo_rl.train("grpo", **arguments)
