"""How often automatic grading agrees with the people who judged EVOUNA's TriviaQA answers (Wang et al. 2023).

python -m benchmarks.grading evouna_triviaqa.jsonl
"""

import sys

from comeagain.engine.grading import answers_question
from comeagain.runtime.tables import read_records
from comeagain.training.statistics import proportion

SYSTEMS = ("fid", "gpt35", "chatgpt", "gpt4", "newbing")


def main(path: str) -> None:
    agreed: dict[str, list[bool]] = {"All answers": [], "Gold answers with a digit": []}
    for row in (record.fields for record in read_records(path)):
        gold = str(row["golden_answer"]).split("/")
        for system in SYSTEMS:
            answer, judged = row[f"answer_{system}"], row[f"judge_{system}"]
            if not row["improper"] and isinstance(judged, bool) and isinstance(answer, str):
                same = answers_question(answer, gold, row["question"]) == judged
                agreed["All answers"].append(same)
                if any(map(str.isdigit, "".join(gold))):
                    agreed["Gold answers with a digit"].append(same)
    for name, outcomes in agreed.items():
        print(f"{name}: {proportion(outcomes).percent()}% of {len(outcomes):,}")


if __name__ == "__main__":
    main(*sys.argv[1:])
