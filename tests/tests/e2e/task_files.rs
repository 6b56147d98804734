//! Tasks are read however people save or send them.

use std::fs;

use crynux_tests::{Launch, Mode, Tiny, run_tasks, windows_text};
use tempfile::NamedTempFile;

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let (tasks, expected) = Tiny::get().cases("llama", Mode::DeviceMap);
    let saved = NamedTempFile::new().unwrap();
    fs::write(&saved, windows_text(&fs::read_to_string(&tasks[0]).unwrap())).unwrap();
    assert_eq!(run_tasks(&[saved], 1, Mode::DeviceMap).outcomes, expected[..1]);
}

#[test]
fn a_task_on_stdin_is_answered_on_stdout() {
    let (tasks, expected) = Tiny::get().cases("llama", Mode::DeviceMap);
    let launch = Launch::run_on_cpu(1).option("--task", "-").stdin(fs::read(&tasks[0]).unwrap());
    assert_eq!(launch.succeeds().trim_end(), expected[0].result);
}
