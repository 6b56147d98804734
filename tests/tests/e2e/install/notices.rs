use std::fs;

use crynux_tests::{Launch, workspace};

#[test]
fn the_notices_cover_the_c_libraries_and_only_what_is_linked() {
    let folder = tempfile::tempdir().unwrap();
    Launch::of("python3").arg(workspace().join("scripts/notices.py")).arg(folder.path()).succeeds();
    let index = fs::read_to_string(folder.path().join("README.txt")).unwrap();
    let folder_of = |name: &str| {
        let mut entries = index.lines().filter_map(|line| Some(line.split_once(": ")?.0));
        entries.find(|entry| entry.rsplit_once('-').is_some_and(|(it, _)| it == name))
    };
    for (name, file, words) in [
        ("mozjpeg-sys", "LICENSE", "Independent JPEG Group"),
        ("libwebp-sys", "vendor/COPYING", "Google Inc."),
        ("libwebp-sys", "vendor/PATENTS", "patent license"),
        ("onig_sys", "oniguruma/COPYING", "Kosako"),
        ("tch", "LICENSE-MIT", "Permission is hereby granted"),
    ] {
        let notice = folder.path().join(folder_of(name).unwrap()).join(file);
        assert!(fs::read_to_string(notice).unwrap().contains(words), "{name}");
    }
    assert_eq!(["proptest", "cc", "serde_derive", "crynux-protocol"].map(folder_of), [None; 4]);
}
