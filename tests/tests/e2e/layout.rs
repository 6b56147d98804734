//! Which modules may use which: the launcher's order in full, and the worker's `numerics`.

use std::fs;
use std::path::{Path, PathBuf};

use crynux_tests::workspace;

fn rust_files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| rust_files(&entry.unwrap().path())).collect(),
        Err(_) if path.extension().is_some_and(|it| it == "rs") => vec![path.into()],
        Err(_) => Vec::new(),
    }
}

/// The lines under `folder` that name the module `path`, such as `crate::engine`.
fn uses(folder: &Path, path: &str) -> Vec<String> {
    let names_it = |line: &&str| {
        let mut rests = line.split(path).skip(1);
        rests.any(|rest| !rest.starts_with(|next: char| next.is_alphanumeric() || next == '_'))
    };
    let mut found = Vec::new();
    for file in rust_files(folder) {
        let text = fs::read_to_string(&file).unwrap();
        let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
        found.extend(code.filter(names_it).map(|line| format!("{}: {line}", file.display())));
    }
    found
}

#[test]
fn launcher_modules_use_only_those_declared_after_them() {
    let source = workspace().join("launcher/src");
    for (index, parent) in
        [("lib.rs", "crate"), ("crynux/mod.rs", "crate::crynux"), ("ranks/mod.rs", "crate::ranks")]
    {
        let index = source.join(index);
        let text = fs::read_to_string(&index).unwrap();
        let declared = text.lines().filter_map(|it| it.strip_prefix("pub mod ")?.strip_suffix(';'));
        let modules: Vec<_> = declared.collect();
        assert!(modules.len() > 3, "{} declares {modules:?}", index.display());
        for (position, module) in modules.iter().enumerate() {
            let folder = index.with_file_name(module);
            // It would hide which modules are used.
            assert_eq!(uses(&folder, &format!("{parent}::{{")), [""; 0]);
            for above in &modules[..position] {
                assert_eq!(uses(&folder, &format!("{parent}::{above}")), [""; 0]);
            }
        }
    }
    assert!(!uses(&source.join("cli"), "crate::engine").is_empty());
}

#[test]
fn openai_s_routes_do_not_go_through_crynux_s_schema() {
    let serve = workspace().join("launcher/src/frontends/serve");
    assert!(serve.join("openai").is_dir() && !uses(&serve, "crate::crynux").is_empty());
    for folder in ["openai", "anthropic", "generation"] {
        assert_eq!(uses(&serve.join(folder), "crate::crynux"), [""; 0]);
    }
}

#[test]
fn vision_and_diffusion_do_not_use_the_decoder_s_numerics() {
    for module in ["vision", "diffusion", "nn", "kernels"] {
        let folder = workspace().join("worker/src").join(module);
        assert!(folder.is_dir(), "{module}");
        assert_eq!(uses(&folder, "crate::numerics"), [""; 0]);
    }
}
