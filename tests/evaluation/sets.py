"""Tiny data sets, each written twice: in its publisher's files, and as a folder that stands in for the hub's copy."""

import gzip
import json
import random
import re

import yaml

from support import tiny

_WORDS = re.findall(r"\b[a-z]{2,7}\b", tiny.TEXT[:20_000])
ITEMS = 6


def write_sets(files, hub):
    rng = random.Random(0)

    def words(count):
        return " ".join(rng.choices(_WORDS, k=count))

    def write(path, text):
        path = files / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())

    def publish(path, config, split, rows):
        folder = hub / path
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{config}-{split}.jsonl").write_text(json_lines(rows))
        configs = {}
        for file in sorted(folder.glob("*.jsonl")):
            name, _, part = file.stem.rpartition("-")
            configs.setdefault(name, []).append({"split": part, "path": file.name})
        card = {"configs": [{"config_name": name, "data_files": parts} for name, parts in configs.items()]}
        (folder / "README.md").write_text(f"---\n{yaml.safe_dump(card)}---\n")

    each = range(ITEMS)
    rows = [{"text": f"{words(4)}\n\n{words(3 + 14 * n)}"} for n in each]
    write("lambada/lambada_test.jsonl.gz", json_lines(rows))
    publish("EleutherAI/lambada_openai", "default", "test", rows)

    rows = []
    for n in each:
        problems = [
            {"question": words(2) + end, "answer": rng.choice("ABCD"), "options": [words(k) for k in (1, 2, 3, 1)]}
            for end in rng.sample(["?", "   _  .", " "], 2)
        ]
        rows.append({"article": words(14 * n + 1), "problems": str(problems)})
        columns = {name: [x[key] for x in problems] for name, key in _RACE_COLUMNS.items()}
        write(f"race/test/high/{n}.txt", json.dumps({"article": rows[-1]["article"], **columns}))
    publish("EleutherAI/race", "high", "test", rows)

    pages = [f" = {words(2)} = \n \n {words(9 * n + 1)} @-@ it , ( so ) . \n \n = = {words(1)} = = \n " for n in each]
    write("wikitext-103/wiki.test.raw", " \n" + "\n".join(pages))
    write("wikitext-103/wiki.test.tokens.gz", " \n" + "\n".join(pages) + "\n")
    for split in ("train", "validation", "test"):
        publish("EleutherAI/wikitext_document_level", "wikitext-2-raw-v1", split, [{"page": page} for page in pages])
    lines = [{"text": f"{line}\n" if line.strip() else ""} for line in ["", *"\n".join(pages).split("\n")]]
    publish("Salesforce/wikitext", "wikitext-103-v1", "test", lines)

    for split in ("train", "validation"):
        is_train = split == "train"

        rows = [{"question": words(3), "title": words(1), "passage": words(5), "answer": n % 3 > 0} for n in each]
        write(f"boolq/{'train' if is_train else 'dev'}.jsonl", json_lines(rows))
        rows = [
            {"question": x["question"], "passage": f"{x['title']} -- {x['passage']}", "label": int(x["answer"])}
            for x in rows
        ]
        publish("aps/super_glue", "boolq", split, rows)

        starts, labels = [words(n) for n in each], rng.choices([0, 1], k=ITEMS)  # Solutions often begin alike.
        rows = [{"goal": words(3), "sol1": f"{x} {words(1)}".strip(), "sol2": f"{x} {words(3)} "} for x in starts]
        rows[-1]["sol2"] = f"{rows[-1]['sol1']} and more"
        name = "train" if is_train else "valid"
        write(f"piqa/{name}.jsonl", json_lines(rows))
        write(f"piqa/{name}-labels.lst", "".join(f"{label}\n" for label in labels))
        publish("baber/piqa", "default", split, [x | {"label": y} for x, y in zip(rows, labels, strict=True)])

        rows = [
            {"activity_label": words(1), "ctx_a": f"[header] {words(3)}.", "ctx_b": words(n % 3), "label": n % 4}
            | {"endings": [f"[title] {words(2)}", words(1), words(4), words(2)]}
            for n in each
        ]
        write(f"hellaswag/hellaswag_{'train' if is_train else 'val'}.jsonl", json_lines(rows))
        publish("Rowan/hellaswag", "default", split, [x | {"label": str(x["label"])} for x in rows])

        rows = [
            {"sentence": f"{words(3)} _ {words(2)}.", "option1": words(1), "option2": words(2), "answer": "12"[n % 2]}
            for n in each
        ]
        write(f"winogrande/{'train_xl' if is_train else 'dev'}.jsonl", json_lines(rows))
        publish("allenai/winogrande", "winogrande_xl", split, rows)

        rows = [{"premise": words(4), "hypothesis": words(2), "label": n % 3} for n in each]
        theirs = [{"context": x["premise"], "hypothesis": x["hypothesis"], "label": "enc"[x["label"]]} for x in rows]
        write(f"anli/R2/{'train' if is_train else 'test'}.jsonl", json_lines(theirs))
        for name in ["train_r2"] if is_train else ["dev_r2", "test_r2"]:
            publish("facebook/anli", "default", name, rows)

        rows = [{"premise": words(4), "hypothesis": words(2), "label": n % 2} for n in each]
        table = [f"{'non-' * x['label']}entailment\t(x)\t{x['premise']}\t{x['hypothesis']}\n" for x in rows]
        name = "train" if is_train else "evaluation"
        write(f"hans/heuristics_{name}_set.txt", "gold_label\tparse\tsentence1\tsentence2\n" + "".join(table))
        publish("jhu-cogsci/hans", "default", split, rows)

        rows = [{"sentence1": f"we {words(1)} it", "sentence2": words(2), "start1": 3, "label": n % 2} for n in each]
        name = "train" if is_train else "dev"
        write(f"wic/{name}/{name}.data.txt", "".join(f"x\tV\t1-0\t{x['sentence1']}\t{x['sentence2']}\n" for x in rows))
        write(f"wic/{name}/{name}.gold.txt", "".join(f"{'FT'[x['label']]}\n" for x in rows))
        publish("aps/super_glue", "wic", split, [x | {"end1": len(x["sentence1"]) - 3} for x in rows])

        rows = [{"context": words(5), "question": f"{words(2)}?", "answers": {"text": [words(1)] * 2}} for _ in each]
        paragraphs = [
            {"context": x["context"], "qas": [x | {"answers": [{"text": text} for text in x["answers"]["text"]]}]}
            for x in rows
        ]
        write(f"squad/{name}-v1.1.json", json.dumps({"data": [{"paragraphs": paragraphs}]}))
        publish("rajpurkar/squad", "default", split, rows)

        rows, name = [{"article": words(8), "highlights": words(3)} for _ in each], "validation" if is_train else "test"
        write(f"cnn_dailymail/{name}.jsonl", json_lines(rows))
        publish("abisee/cnn_dailymail", "3.0.0", name, rows)


_RACE_COLUMNS = {"questions": "question", "answers": "answer", "options": "options"}


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)
