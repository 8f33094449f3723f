import random
import re
from pathlib import Path
from statistics import mean

import numpy as np
import pytest
from datatrove.pipeline.formatters import FTFYFormatter
from scipy.sparse import coo_array, csgraph

from curatebench import corpora, planted
from mtnlg_data.curation import words
from mtnlg_data.curation.filters import dedup
from mtnlg_data.curation.filters.cleaning import Repair
from mtnlg_data.curation.filters.quality import pareto_keeps
from mtnlg_data.curation.filters.quality_training import choose_samples, train_classifier
from mtnlg_data.curation.words import Words


def numbered(letter: str, count: int) -> str:
    return " ".join(f"{letter}{number}" for number in range(count))


def test_words_are_those_of_a_regular_expression(prose: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(words, "_CHUNK_CHARACTERS", 999)
    text = prose + " ÉCOLE école, “Don’t” 🙂 end"  # noqa: RUF001
    found, expected = Words(text), re.findall(r"[^\W_]+", text)
    assert [text[start:end] for start, end in zip(found.starts, found.ends, strict=True)] == expected
    lowered = [word.lower() for word in expected]
    triples = list(zip(lowered, lowered[1:], lowered[2:], strict=False))
    for hashes, items in ((found.hashes.tolist(), lowered), (found.ngrams(3).tolist(), triples)):
        assert len(set(zip(hashes, items, strict=True))) == len(set(hashes)) == len(set(items))
    assert [len(Words(text)) for text in ("", " .", "日本語 a")] == [0, 0, 4]


def test_repair_equals_datatroves() -> None:
    rng, ours, theirs = random.Random(1), Repair(), FTFYFormatter()
    atoms = ["cafÃ©", "â€™", "é", "&amp;", "&", "<", "\x1b[1m", "\x92", "\0", "\ufeff", "word", " ", "\n", "\n", "\r"]
    atoms += list("\u2018\u2019\u201c\u201d\u2013\u2014\u2026\u2022")
    for _ in range(1000):
        text = "".join(rng.choices(atoms, k=rng.randrange(16)))
        assert ours.format(text) == theirs.format(text)


def test_components_equal_scipys_and_keep_their_first_document() -> None:
    pairs, survivors = np.random.default_rng(1).integers(0, 500, (2, 300)), np.arange(500)
    dedup.join(survivors, np.split(pairs, 3, axis=1))
    _, labels = csgraph.connected_components(coo_array((np.ones(300), tuple(pairs)), (500, 500)), directed=False)
    assert survivors.tolist() == [labels.tolist().index(label) for label in labels]


def test_planted_duplicates(real_data: Path, tmp_path: Path) -> None:
    copies, originals_removed = planted.planted_copies(real_data, tmp_path, 200)
    assert mean(copy.removed for copy in copies if copy.similarity >= 0.9) >= 0.95
    assert mean(copy.removed for copy in copies if copy.similarity < 0.5) < 0.01
    assert originals_removed == 0


def test_planted_task_passages(real_data: Path, tmp_path: Path) -> None:
    found = planted.planted_passages(real_data, tmp_path, 50)
    assert (found["planted"], found["left"]) == (100, 0)
    assert found["kept_characters"] > 0.6 * found["host_characters"]


def test_the_rules_of_cutting(tmp_path: Path) -> None:
    passage, short, phrase = numbered("p", 30), numbered("s", 8), numbered("c", 13)
    (tmp_path / "task.txt").write_text("\n".join([passage, short, phrase, numbered("t", 7)]))
    before, after = numbered("a", 150), numbered("b", 150)
    untouched = [f"{before} {numbered('t', 7)} {numbered('p', 12)} {numbered('s', 7)}"]
    untouched += [f"{phrase} host{number}" for number in range(10)]  # A common phrase.
    documents = [
        f"{before} {passage.upper().replace(' ', ', ')} {after}",
        f"{before} {short} too little follows",
        f" {before} ".join([short] * 11),
        *(f"{passage} host{number}" for number in range(10)),  # As common, but too long for chance.
        *untouched,
    ]
    source = corpora.write_texts(tmp_path / "a.jsonl", documents)
    corpora.run(tmp_path / "out", sources=source, decontaminate={"tasks": str(tmp_path / "task.txt"), "common": 10})
    first, second, third, *rest = corpora.texts(tmp_path / "out/a.jsonl")
    assert before.startswith(first + " ")
    assert len(before) - 210 < len(first) <= len(before) - 199
    assert after.endswith(" " + second)
    assert len(after) - 210 < len(second) <= len(after) - 199
    assert (third, rest) == (first, untouched)


def test_the_classifier_ranks_unseen_pages(real_data: Path) -> None:
    rows = corpora.records(real_data / corpora.QUALITY)
    good, bad = ([row["text"] for row in rows if row["label"] == label] for label in (1, 0))
    classifier = train_classifier(choose_samples(good[40:] * 2, 200, 1), choose_samples(bad[40:], 200, 1))
    assert (classifier.metadata.good, classifier.metadata.bad) == (200, 187)
    high, low = (np.array([classifier.score(Words(text)) for text in texts[:40]]) for texts in (good, bad))
    assert (high[:, None] > low).mean() > 0.75
    assert high.mean() > 0.5 > low.mean()
    assert 0.75 < classifier.metadata.auc < 0.95
    mixed = choose_samples(good + bad, 300, 1)
    assert abs(train_classifier(mixed[::2], mixed[1::2]).metadata.auc - 0.5) < 0.12  # Nothing leaks between folds.


@pytest.mark.parametrize("score", [0, 0.6, 1])
def test_pareto_sampling_follows_gpt3s_rule(score: float) -> None:
    theirs = (np.random.default_rng(1).pareto(3, 20_000) > 1 - score).mean()
    assert mean(pareto_keeps(str(n), score, 3, seed=1) for n in range(20_000)) == pytest.approx(theirs, abs=0.015)
