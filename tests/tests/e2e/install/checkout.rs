use std::fs;

use crynux_tests::{Launch, workspace};

#[test]
fn setup_names_the_libtorch_that_ranks_load_and_refuses_to_claim_another() {
    let said = Launch::new("setup").succeeds();
    let ["libtorch", version, "in", folder] =
        said.trim_end().splitn(4, ' ').collect::<Vec<_>>()[..]
    else {
        panic!("{said}")
    };
    assert!(fs::read_to_string(format!("{folder}/version.py")).unwrap().contains(version));
    Launch::new("setup").option("--torch", folder).succeeds();
    Launch::new("setup").option("--torch", "1.0.0").fails_with(&[version, "not 1.0.0"]);
}

#[test]
fn a_torch_that_is_not_there_is_not_remembered() {
    let choice = || fs::read(workspace().join(".torch-choice")).ok();
    let (before, empty) = (choice(), tempfile::tempdir().unwrap());
    let setup = Launch::of(workspace().join("scripts/setup"));
    let failed = setup.option("--torch", empty.path()).finish();
    assert!(
        !failed.status.success() && failed.stderr.contains("there is no torch in"),
        "{failed:?}"
    );
    assert_eq!(choice(), before);
}
