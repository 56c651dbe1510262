import json

from samedevice.check.findings import Finding, Location
from samedevice.check.simulator.recording.journal import Journal, read_report


def fault(line, message="Expected all tensors"):
    return Finding("device-mismatch", message, at=Location("a.py", line), exception="RuntimeError")


def test_the_same_fault_in_two_processes_is_one_finding(tmp_path):
    for times in (2, 3):
        journal = Journal(tmp_path)
        journal.counts[1] += 10
        for _ in range(times):
            journal.add(fault(1), "finding")
    report = read_report(tmp_path)
    assert [finding.count for finding in report.findings] == [5]
    assert report.operators == {"cuda:0": 20}


def test_a_death_that_quotes_another_processs_fault_makes_that_fault_the_finding(tmp_path):
    child, parent = Journal(tmp_path), Journal(tmp_path)
    child.add(fault(7), "raised")
    child.add(fault(9), "raised")
    text = 'Caught in worker:\n  File "a.py", line 7, in step\nRuntimeError: Expected all tensors'
    parent.add_death(Finding("uncaught-exception", "Caught in worker"), [], text)
    report = read_report(tmp_path)
    assert ([f.at.line for f in report.findings], [w.at.line for w in report.warnings]) == (
        [7],
        [9],
    )


def test_an_unrelated_death_leaves_a_caught_fault_a_warning(tmp_path):
    journal = Journal(tmp_path)
    journal.add(fault(7), "raised")
    journal.add_death(Finding("uncaught-exception", "x"), [], "KeyError: 'x'")
    report = read_report(tmp_path)
    assert ([f.kind for f in report.findings], len(report.warnings)) == (["uncaught-exception"], 1)


def test_a_line_cut_short_by_a_kill_is_ignored(tmp_path):
    Journal(tmp_path).add(fault(1), "finding")
    with open(next(tmp_path.glob("*.jsonl")), "a") as file:
        file.write(json.dumps({"slot": 30, "finding": {}})[:12])
    assert len(read_report(tmp_path).findings) == 1


def test_repeats_take_no_room(tmp_path):
    journal = Journal(tmp_path)
    sizes = []
    for _ in range(100):
        journal.add(fault(1), "finding")
        journal.add_transfers((fault.__code__, 2), 1, 0, 1)
        sizes.append(sum(path.stat().st_size for path in tmp_path.iterdir()))
    assert sizes[0] == sizes[-1]
    assert read_report(tmp_path).transfers.to_device == 100
