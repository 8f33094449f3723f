"""Every task that has a name. Importing this is quick, so that an error shows at once."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from mtnlg.errors import MtnlgError, suggestion
from mtnlg_eval.tasks import custom, publishers
from mtnlg_eval.tasks.base import File, Hub, Task
from mtnlg_eval.tasks.glue import GLUE

_LAMBADA = Task(
    name="lambada",
    definition="lambada/lambada_openai.yaml",
    metrics=("acc", "perplexity"),
    files=(File("lambada/lambada_test.jsonl", publishers.lambada),),
    rows=5153,
    publisher="OpenAI's GPT-2 release",
)
_PAPER = [
    _LAMBADA,
    Task(
        name="race-h",
        definition="race/race.yaml",
        files=(File("race/test/high", publishers.race),),
        rows=1045,
        publisher="RACE, by Lai et al. at CMU",
    ),
    Task(
        name="boolq",
        definition="super_glue/boolq/default.yaml",
        files=(File("boolq/val.jsonl", publishers.boolq), File("boolq/dev.jsonl", publishers.boolq)),
        shot_files=(
            File("boolq/train.jsonl", publishers.boolq),
            File("boolq/superglue_train_32.jsonl", publishers.boolq),
        ),
        rows=3270,
        shot_rows=9427,
        publisher="SuperGLUE's BoolQ (or dev.jsonl from Google's release)",
    ),
    Task(
        name="piqa",
        definition="piqa/piqa.yaml",
        metrics=("acc_norm", "acc"),
        files=(File("piqa/valid.jsonl", publishers.piqa),),
        shot_files=(File("piqa/train.jsonl", publishers.piqa),),
        rows=1838,
        shot_rows=16113,
        publisher="PIQA, by Bisk et al., with valid-labels.lst",
    ),
    Task(
        name="hellaswag",
        definition="hellaswag/hellaswag.yaml",
        metrics=("acc_norm", "acc"),
        files=(
            File("hellaswag/hellaswag_val.jsonl", publishers.hellaswag),
            File(
                "hellaswag/hellaswag_val_full.txt",
                publishers.hellaswag_text,
                "llama.cpp's copy, which drops a space before some endings",
            ),
            File("hellaswag/hellaswag_val_sample.jsonl", publishers.hellaswag),
        ),
        shot_files=(File("hellaswag/hellaswag_train.jsonl", publishers.hellaswag),),
        rows=10042,
        shot_rows=39905,
        publisher="HellaSwag, by Zellers et al.",
    ),
    Task(
        name="winogrande",
        definition="winogrande/default.yaml",
        files=(File("winogrande/dev.jsonl", publishers.winogrande),),
        shot_files=tuple(
            File(f"winogrande/train_{size}.jsonl", publishers.winogrande) for size in ("xl", "l", "m", "s", "xs")
        ),
        rows=1267,
        shot_rows=40398,
        publisher="WinoGrande 1.1, by AI2",
    ),
    Task(
        name="anli-r2",
        definition="anli/anli_r2.yaml",
        files=(File("anli/R2/test.jsonl", publishers.anli),),
        shot_files=(File("anli/R2/train.jsonl", publishers.anli), File("anli/R2/dev.jsonl", publishers.anli)),
        rows=1000,
        shot_rows=45460,
        publisher="Adversarial NLI 1.0, by Facebook AI",
    ),
    Task(
        name="hans",
        definition={
            "output_type": "multiple_choice",
            "doc_to_text": "{{premise}}\nQuestion: {{hypothesis}} True or False?\nAnswer:",
            "doc_to_choice": ["True", "False"],
            "doc_to_target": "label",
            "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
            "metadata": {"version": 1, "protocol": "ANLI's prompt with True or False"},
        },
        hub=Hub("jhu-cogsci/hans", None, "validation", "train", revision="refs/convert/parquet"),
        files=(File("hans/heuristics_evaluation_set.txt", publishers.hans),),
        shot_files=(File("hans/heuristics_train_set.txt", publishers.hans),),
        rows=30000,
        shot_rows=30000,
        publisher="HANS, by McCoy et al.",
    ),
    Task(
        name="wic",
        definition="super_glue/wic/default.yaml",
        files=(
            File("wic/val.jsonl", publishers.wic_superglue),
            File("wic/dev/dev.data.txt", publishers.wic, "the authors' copy, with spaces before punctuation"),
        ),
        shot_files=(
            File("wic/train.jsonl", publishers.wic_superglue),
            File("wic/train/train.data.txt", publishers.wic),
        ),
        rows=638,
        shot_rows=5428,
        publisher="SuperGLUE's WiC",
    ),
]
_OTHERS = [
    replace(_LAMBADA, name="lambada-cloze", definition="lambada_cloze/lambada_openai_cloze.yaml"),
    Task(
        name="wikitext",
        definition="wikitext/wikitext.yaml",
        metrics=("word_perplexity", "bits_per_byte"),
        files=tuple(File(f"wikitext-{size}/wiki.test.raw", publishers.wikitext_articles) for size in (103, 2)),
        rows=62,
        publisher="the raw WikiText-103 or WikiText-2, by Salesforce",
        takes_shots=False,
    ),
    Task(
        name="wikitext-megatron",
        kind="sliding:SlidingEvaluator",
        hub=Hub("Salesforce/wikitext", "wikitext-103-v1", "test"),
        metrics=("word_perplexity", "token_perplexity"),
        files=(File("wikitext-103/wiki.test.tokens", publishers.wikitext_lines),),
        rows=4358,
        publisher="the word-level WikiText-103, by Salesforce",
        takes_shots=False,
    ),
    Task(
        name="squad",
        kind="generative:AnswerEvaluator",
        hub=Hub("rajpurkar/squad", None, "validation", "train"),
        metrics=("f1", "exact_match"),
        files=(File("squad/dev-v1.1.json", publishers.squad),),
        shot_files=(
            File("squad/train-v1.1.json", publishers.squad),
            File("squad/train-v1.1-part.json", publishers.squad),
        ),
        rows=10570,
        shot_rows=87599,
        publisher="SQuAD 1.1, by Stanford",
    ),
    Task(
        name="cnn-dailymail",
        kind="generative:SummaryEvaluator",
        hub=Hub("abisee/cnn_dailymail", "3.0.0", "test", "validation"),
        metrics=("rouge2", "rouge1", "rougeL"),
        files=(
            File("cnn_dailymail/test.jsonl", publishers.cnn_dailymail),
            File("cnn_dailymail/test_sample.jsonl", publishers.cnn_dailymail),
        ),
        shot_files=(File("cnn_dailymail/validation.jsonl", publishers.cnn_dailymail),),
        rows=11490,
        shot_rows=13368,
        publisher="CNN/DailyMail 3.0.0, as JSON Lines of article and highlights",
    ),
]

TASKS = {task.name: task for task in _PAPER + _OTHERS + GLUE}
GROUPS = {"mt-nlg": [task.name for task in _PAPER]}
_OTHER_NAMES = {"lambada-openai": "lambada", "race": "race-h", "sst-2": "sst2", "sts-b": "stsb"}


def find_tasks(names: Iterable[str]) -> list[Task]:
    """Each name is a task, a group, or the path of a user's own file."""
    found: dict[str, Task] = {}
    for given in names:
        name = given.lower().replace("_", "-")
        name = _OTHER_NAMES.get(name, name)
        if name in GROUPS or name in TASKS:
            tasks = [TASKS[each] for each in GROUPS.get(name, [name])]
        elif custom.looks_like_file(given):
            tasks = [custom.read_task(given)]
        else:
            raise MtnlgError(f"There is no task '{given}'. {suggestion(name, [*GROUPS, *TASKS])}")
        for task in tasks:
            if found.setdefault(task.name, task).files[0].path != task.files[0].path:
                raise MtnlgError(f"Two of the files would both be reported as '{task.name}'. Rename one.")
    return list(found.values())
