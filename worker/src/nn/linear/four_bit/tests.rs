//! What the CPU can show of the path that cards take.

use std::path::Path;
use std::process::Command;

use crynux_protocol::description::DType;

use super::*;

fn python(arguments: &[&str]) -> String {
    let scripts = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("scripts");
    let mut python = Command::new(scripts.join("python"));
    let output = python.current_dir(scripts).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn every_shape_takes_the_kernel_that_bitsandbytes_chooses() {
    let choices = python(&["-m", "reference.bitsandbytes.dispatch"]);
    let (rows, problems) = choices.split_once('\n').unwrap();
    let rows: Vec<i64> = rows.split(' ').map(|count| count.parse().unwrap()).collect();
    for line in problems.lines() {
        let words: Vec<_> = line.split(' ').collect();
        let [architecture, multiprocessors, n, k] =
            [0, 1, 2, 3].map(|at| words[at].parse().unwrap());
        let dispatch = Dispatch::new(architecture, multiprocessors).unwrap();
        let (dtype, shape): (DType, _) = (words[4].parse().unwrap(), [n, k].map(i64::from));
        let letter = |&rows: &i64| if dispatch.is_fused(dtype, rows, shape) { 'F' } else { 'D' };
        assert_eq!(String::from_iter(rows.iter().map(letter)), words[5], "{line}");
    }
    assert!(problems.lines().count() > 10_000);
}

#[test]
fn another_card_is_refused_by_name() {
    assert!(Dispatch::new(100, 148).is_err_and(|error| error.to_string().contains("is sm_100")));
}

#[test]
fn the_library_for_cards_links_to_libtorchs_and_has_every_function() {
    let folder = python(&["-c", "import os; print(os.environ['CRYNUX_LAUNCH_BITSANDBYTES'])"]);
    let library = Path::new(folder.trim_end()).join("bitsandbytes/libbitsandbytes_cuda130.so");
    CudaLibrary::open(&library).unwrap();
}
