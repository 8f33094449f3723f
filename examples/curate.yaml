# MT-NLG's data recipe. docs/curation.md lists every key. Paths start from the working folder.
out: data/corpus

sources:  # Of two copies of a document, the one in the earlier source stays.
  - {name: books, path: raw/books/, weight: 15, skip: [quality]}
  - {name: wikipedia, path: "raw/wikipedia/*.parquet", weight: 5, skip: [quality]}
  - {name: webtext, path: raw/webtext.jsonl.zst, weight: 20, skip: [quality]}
  - {name: crawl, path: "raw/crawl/**/*.warc.gz", weight: 60}

repair: true
cleanup: true
language: {keep: [en]}
quality:
  good: [raw/webtext.jsonl.zst, "raw/wikipedia/*.parquet"]
  bad: raw/crawl-sample.warc.gz
  alpha: 3
exact_duplicates: true
near_duplicates: {similarity: 0.8}
decontaminate:
  tasks: [tasks/lambada_test.jsonl.gz, tasks/boolq/]

tokenizer: openai-community/gpt2
training_tokens: 270e9

executor: local  # Or pass --executor ray, or --executor slurm.
slurm: {partition: cpu, time: "12:00:00"}
