from probeshift.storage.events import EventLog, StageEstimate
from probeshift.storage.progress import ProgressReader

STAGES = [StageEstimate(name="light", units=2, seconds=1), StageEstimate(name="heavy", units=1, seconds=9)]


def test_progress_merges_workers_and_defers_partial_line(tmp_path):
    first_log, second_log, reader = (
        EventLog(tmp_path, STAGES),
        EventLog(tmp_path, STAGES),
        ProgressReader(tmp_path),
    )
    for log in (first_log, second_log):
        log.write_event("done", "Done a", unit="a", stage="light")
    with min(tmp_path.iterdir()).open("ab", buffering=0) as stream:
        stream.write(b'not an event\n{"time": 1, "kind": "done", "un')
        progress = reader.poll()
        assert (progress.state, progress.completed_fraction) == ("running", 0.05)
        stream.write(b'it": "c", "stage": "heavy"}\n')
    assert [stage.completed_count for stage in reader.poll().stages] == [1, 1]
    first_log.write_event("finished")
    second_log.write_event("error", "Out of memory")
    first_log.close()
    second_log.close()
    assert (reader.poll().state, reader.poll().error_message) == ("crashed", "Out of memory")
