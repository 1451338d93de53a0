"""The paper's benchmarks: where each is, and its prompt. `rewards.scorers` has the metric of the same name."""

import base64
import re
from collections.abc import Sequence
from typing import Any

from recap_jax.data.columns import literal
from recap_jax.data.paper_sets import VLM_R1
from recap_jax.data.records import Record, Source
from recap_jax.data.schemas import Fields, Schema
from recap_jax.data.turns import IMAGE_MARK, as_text
from recap_jax.rewards import choices

LETTER = "Answer with only the letter of the right option."
SHORT = "Answer with a single word or phrase."
STEP_BY_STEP = "Solve it step by step, and put the final answer in \\boxed{}."
NUMBERED_IMAGE = re.compile(r"<image ?(\d+)>")
ROTATIONS = 1_000_000  # MMBench rows whose indexes agree modulo this are one question with its options rotated
LONGEST_INDEX = 64  # a shorter `image` cell in a VLMEvalKit file names the row that holds the image
CIRCULAR = ("mmbench",)  # a question counts only if all rows of its `group` are right


def _row(question: str, answer: Any, image: Any, request: str, options: Sequence[Any] = (), **details: Any) -> Fields:
    """`details` may hold a `hint`, and whatever the scorer needs."""
    options = [as_text(option).strip() for option in options]
    lines = [_cell(details.pop("hint", None)), question.strip(), choices.listing(options), request]
    prompt = "\n".join(filter(None, lines)).replace(IMAGE_MARK, "").strip()
    return {"prompt": prompt, "answer": answer, "image": image, "options": options, **details}


def _cell(value: Any) -> str:
    return "" if (text := as_text(value).strip()) in ("nan", "NaN") else text


def _letter_columns(row: Fields) -> list[str]:
    cells = [_cell(row.get(letter)) for letter in choices.LETTERS]
    return cells[: max(index for index, cell in enumerate(cells) if cell) + 1]


def _sat(row: Fields) -> Fields:
    hint = "The images are frames from one moving camera, in order." if len(row["image_bytes"]) > 1 else ""
    answer = choices.LETTERS[int(row["correct_answer_idx"])]
    return _row(row["question"], answer, row["image_bytes"], LETTER, row["answers"], hint=hint)


def _by_index(row: Fields) -> Fields:
    options, answer = row.get("choices") or row["options"], choices.LETTERS[int(row["answer"])]
    return _row(row["question"], answer, row["image"], LETTER, options, hint=row.get("hint"))


def _mathvista(row: Fields) -> Fields:
    question = row["question"] + (f" (Unit: {row['unit']})" if _cell(row.get("unit")) not in ("", "none") else "")
    details = {key: row[key] for key in ("question_type", "answer_type", "precision")}
    if row["question_type"] == "multi_choice":
        answer = choices.LETTERS[row["choices"].index(row["answer"])]
        return _row(question, answer, row["decoded_image"], LETTER, row["choices"], **details)
    kinds = {"integer": "an integer", "list": "a Python list"}
    kind = kinds.get(row["answer_type"]) or f"a number with {int(row['precision'] or 1)} decimal place(s)"
    return _row(question, row["answer"], row["decoded_image"], f"End with the final answer, as {kind}.", **details)


def _short(row: Fields) -> Fields:
    return _row(row["question"], row["answers"] if "answers" in row else [row["answer"]], row["image"], SHORT)


def _vizwiz(row: Fields) -> Fields:
    request = f"If the picture does not show enough to tell, reply 'Unanswerable'. {SHORT}"
    return _row(row["question"], row["answers"], row["image"], request)


def _mmmu(row: Fields) -> Fields:
    options, kind = literal(row["options"]), row.get("question_type")
    if "question" not in row:  # MMMU-Pro's vision config, whose question is in the picture
        return _row("Answer the question in the picture.", row["answer"], row["image"], LETTER, options)
    plain = _row(row["question"], row["answer"], None, LETTER if options else SHORT, options, question_type=kind)
    images = {str(number): image for number in range(1, 10) if (image := row.get(f"image_{number}"))}
    placed = []

    def place(mention: re.Match[str]) -> str:
        """An image goes where it is first mentioned."""
        if mention[1] not in images:
            return f"image {mention[1]}"
        placed.append(images.pop(mention[1]))
        return IMAGE_MARK

    prompt = NUMBERED_IMAGE.sub(place, plain["prompt"])
    return plain | {"prompt": IMAGE_MARK * len(images) + prompt, "image": [*images.values(), *placed]}


def _mathvision(row: Fields) -> Fields:
    question = NUMBERED_IMAGE.sub("", row["question"])  # the one picture holds them all
    return _row(question, row["answer"], row.get("decoded_image") or row["image"], STEP_BY_STEP, row["options"])


def _mathverse(row: Fields) -> Fields:
    return _row(row["query_wo"], row["answer"], row["image"], "")


def _mmbench(row: Fields) -> Fields:
    details = {"hint": row.get("hint"), "group": int(row["index"]) % ROTATIONS}
    return _row(row["question"], row["answer"], row["image"], LETTER, _letter_columns(row), **details)


def _ocrbench(row: Fields) -> Fields:
    return _row(row["question"], row["answer"], row["image"], "", dataset=row["dataset"])


def _vstar(row: Fields) -> Fields:
    return _row(row["text"], row["label"], row["image"], "" if "letter" in row["text"] else LETTER)


def _lisa(row: Fields) -> Fields:
    request = "Give its bounding box as [x1, y1, x2, y2] inside <answer> </answer> tags."
    return _row(row["problem"], row["solution"], row["image"], request)


def _vlmevalkit(row: Fields) -> Fields:
    cells = listed if isinstance(listed := literal(row["image"]), list) else [listed]
    images = [base64.b64decode(cell) for cell in cells]
    return _row(row["question"], row["answer"], images, LETTER, _letter_columns(row), hint=row.get("hint"))


def _share_images(source: Source) -> Source:
    places: dict[str, int] = {}

    def with_image(record: Record) -> Record:
        if len(image := str(record.fields.get("image", ""))) > LONGEST_INDEX:
            return record
        if not places:
            places.update({str(source.record(index).fields.get("index")): index for index in range(source.size)})
        holder = source.record(places[image]) if image in places else record
        return record._replace(fields=record.fields | {"image": holder.fields.get("image")})

    return source.map(with_image)


def _hub(location: str, convert: Any) -> Schema:
    return Schema((f"hf://{location}",), convert, _share_images if convert is _vlmevalkit else None)


SCHEMAS = {
    "sat": _hub("nv-njb/SAT?split=test", _sat),
    "scienceqa": _hub("lmms-lab/ScienceQA?config=ScienceQA-IMG&split=test", _by_index),
    "mathvista": _hub("AI4Math/MathVista?split=testmini", _mathvista),
    "chartqa": _hub("lmms-lab/ChartQA?split=test", _short),
    "infovqa": _hub("lmms-lab/DocVQA?config=InfographicVQA&split=validation", _short),
    "mmmu": _hub("lmms-lab/MMMU?split=validation", _mmmu),
    "mmmu_pro": _hub("MMMU/MMMU_Pro?config=standard (10 options)&split=test", _mmmu),
    "ai2d": _hub("lmms-lab/ai2d?split=test", _by_index),
    "mathvision": _hub("MathLLMs/MathVision?split=testmini", _mathvision),
    "mathverse": _hub("CaraJ/MathVerse-lmmseval?config=testmini&split=testmini", _mathverse),
    "mmbench": _hub("lmms-lab/MMBench?config=en&split=dev", _mmbench),
    "vizwiz": _hub("lmms-lab/VizWiz-VQA?split=val", _vizwiz),
    "ocrbench": _hub("echo840/OCRBench?split=test", _ocrbench),
    "vstar": _hub("lmms-lab/vstar-bench?split=test", _vstar),
    "lisa": Schema((f"{VLM_R1}lisa_test.json",), _lisa, image_folder=f"{VLM_R1}lisa-test.zip"),
    "a_okvqa": _hub("Allen8/A-OKVQA?file=a-okvqa.tsv", _vlmevalkit),
    "aesbench": _hub("VLMEval/AesBench?file=AesBench_VAL.tsv", _vlmevalkit),
    "visonlyqa": _hub("ryokamoi/VisOnlyQA_Eval_Real?file=visonlyqa_vlmevalkit.tsv", _vlmevalkit),
    "r_bench_dis": _hub("lcysyzxdxc/R-Bench?file=R-bench-dis.tsv", _vlmevalkit),
}
