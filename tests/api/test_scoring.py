import threading

import numpy as np

import finetune


def test_a_function_of_the_caller_scores_both_models_and_may_fail(cli, capsys):
    assert cli("train", "train.steps=1", "parity.every=0")[0] == 0
    records = [{"prompt": f"Note {n}:", "completion": " ladders", "points": n} for n in range(4)]
    seen, lock = [], threading.Lock()  # A lock cannot be pickled.

    def points(answer, record, reference):
        with lock:
            seen.append((answer, record, reference.strip(), threading.current_thread()))
        return [np.float32(0.5), True, "high"][record["points"]]

    report = finetune.Run("run").evaluate(records, metric=points, base=True, max_new_tokens=2)
    expected = [(record, "ladders", threading.current_thread()) for record in records]
    assert [call[1:] for call in seen] == expected * 2
    answers = report["answers"]
    generated = [a["answer"] for a in answers] + [a["base"]["answer"] for a in answers]
    assert [call[0].strip() for call in seen] == [text.strip() for text in generated]
    assert [answer["score"] for answer in answers] == [0.5, 1, None, None]
    assert "it returned 'high'" in answers[2]["error"]
    assert answers[3]["error"].startswith("IndexError: list index out of range (points, line ")
    assert (report["metric"], report["data"], report["failed"]) == ("points", ["data"], 2)
    assert (report["score"], report["base"]["score"]) == (0.375, 0.375)
    assert report["comparison"]["outcome"] == "noise"
    log = capsys.readouterr().err
    assert "points failed on 2 of 4 answers" in log
    assert "to data[2]:" in log
