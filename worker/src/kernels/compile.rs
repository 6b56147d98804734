//! Compiles kernels for the card and the model at hand, and keeps them on disk.
//!
//! A cached file is named by a hash of all that went into it, and starts with a hash of its own
//! contents. One that is missing, damaged or cannot be written only costs a compilation.

use std::fmt::Display;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use tch::Kind;

use super::{Source, source};
use crate::error::{Error, Result};
use crate::sys::cuda::Card;
use crate::sys::kernel::Module;
use crate::sys::nvrtc;

const COMMON_HEADERS: [Source; 2] = [source!("", "common.cuh"), source!("", "layout.cuh")];
/// The oldest that CUDA 13 compiles for.
const TURING: u32 = 75;
/// It brought bfloat16, and the tensor-core and copy instructions that we use.
pub const AMPERE: u32 = 80;

#[derive(Clone)]
pub struct Build {
    headers: Vec<nvrtc::File>,
    options: Vec<String>,
    min_architecture: u32,
}

impl Build {
    pub fn new(kind: Kind, headers: &[Source]) -> Self {
        let dtype = match kind {
            Kind::Half => "FLOAT16",
            Kind::BFloat16 => "BFLOAT16",
            _ => "FLOAT32",
        };
        // FMA contraction is off and only an explicit `fmaf` fuses, so two copies of a line cannot
        // round differently.
        let options = ["--std=c++17", "--fmad=false", "--device-as-default-execution-space"]
            .map(String::from)
            .to_vec();
        let min_architecture = if kind == Kind::BFloat16 { AMPERE } else { TURING };
        let build = Self { headers: Vec::new(), options, min_architecture };
        build.with_headers(&COMMON_HEADERS).with_headers(headers).define("DTYPE", dtype)
    }

    /// For kernels that use instructions of `architecture`.
    pub fn needing(mut self, architecture: u32) -> Self {
        self.min_architecture = self.min_architecture.max(architecture);
        self
    }

    /// Whether both have the same macros.
    pub fn defines_the_same(&self, other: &Self) -> bool {
        self.options == other.options
    }

    pub fn runs_on(&self, card: Card) -> Result<bool> {
        Ok(card.architecture()? >= self.min_architecture)
    }

    pub fn with_headers(mut self, headers: &[Source]) -> Self {
        self.headers.extend(headers.iter().map(Source::with_layout_checks));
        self
    }

    pub fn define(mut self, name: &str, value: impl Display) -> Self {
        self.options.push(format!("-D{name}={value}"));
        self
    }

    pub fn define_float(self, name: &str, value: f64) -> Self {
        self.define(name, format!("{:e}f", value as f32))
    }

    /// Compiles the sources in parallel, and loads them.
    pub fn load<const N: usize>(&self, card: Card, sources: [Source; N]) -> Result<[Module; N]> {
        let modules = Self::load_each(card, &sources.map(|source| (self, source)))?;
        Ok(modules.try_into().unwrap_or_else(|_| unreachable!("there is a module for each source")))
    }

    /// The same for sources that each have their own build.
    pub fn load_each(card: Card, sources: &[(&Self, Source)]) -> Result<Vec<Module>> {
        let architecture = card.architecture()?;
        if let Some((build, source)) =
            sources.iter().find(|it| it.0.min_architecture > architecture)
        {
            return Err(Error::configuration(format!(
                "the kernels of {} need sm_{} or newer, and this card is sm_{architecture}",
                source.name, build.min_architecture
            )));
        }
        let folder = cache_folder();
        let binaries = std::thread::scope(|scope| {
            let folder = folder.as_deref();
            let threads = Vec::from_iter(sources.iter().map(|&(build, source)| {
                scope.spawn(move || build.binary(source, architecture, folder))
            }));
            Vec::from_iter(threads.into_iter().map(|it| it.join().expect("a panic ends the rank")))
        });
        binaries.into_iter().map(|binary| Module::load(card, &binary?)).collect()
    }

    pub fn binary(
        &self,
        source: Source,
        architecture: u32,
        cache: Option<&Path>,
    ) -> Result<Vec<u8>> {
        let options =
            [&self.options[..], &[format!("--gpu-architecture=sm_{architecture}")]].concat();
        let source = source.with_layout_checks();
        let inputs = format!("{:?}", (nvrtc::version()?, &source, &self.headers, &options));
        let path = cache.map(|folder| folder.join(format!("{:x}.cubin", Sha256::digest(inputs))));
        if let Some(binary) = path.as_deref().and_then(read_cached) {
            return Ok(binary);
        }
        let binary = nvrtc::compile(&source, &self.headers, &options)?;
        if let Some(Err(error)) = path.map(|path| write_cached(&path, &binary)) {
            tracing::debug!("cannot cache {}: {error}", source.name);
        }
        Ok(binary)
    }
}

fn cache_folder() -> Option<PathBuf> {
    let variable =
        |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user_cache =
        || variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    let home = variable("CRYNUX_LAUNCH_HOME").or_else(|| Some(user_cache()?.join("crynux-launch")));
    Some(home?.join("kernels-v1"))
}

fn read_cached(path: &Path) -> Option<Vec<u8>> {
    let file = fs::read(path).ok()?;
    let (hash, binary) = file.split_at_checked(32)?;
    (Sha256::digest(binary)[..] == *hash).then(|| binary.to_vec())
}

/// Writes through a temp file, since several ranks may write one file at the same time.
fn write_cached(path: &Path, binary: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[&Sha256::digest(binary)[..], binary].concat())?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOURCE: Source =
        Source { name: "set.cu", text: "__global__ void set(int* x) { *x = N; }", layouts: &[] };

    #[test]
    fn the_cache_is_used_until_it_is_damaged_or_an_input_changes() {
        let folder = tempfile::tempdir().unwrap();
        let compile = |n: i32| {
            Build::new(Kind::Float, &[])
                .define("N", n)
                .binary(SOURCE, 80, Some(folder.path()))
                .unwrap()
        };
        let binary = compile(1);
        let path = fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();

        write_cached(&path, b"planted").unwrap();
        assert_eq!(compile(1), b"planted");
        assert!(compile(2).starts_with(b"\x7fELF"));
        fs::write(&path, [0; 99]).unwrap();
        assert_eq!(compile(1), binary);
    }

    #[test]
    fn a_mistake_is_reported_with_its_place() {
        let error = Build::new(Kind::Float, &[]).binary(SOURCE, 80, None).unwrap_err().to_string();
        assert!(error.contains("set.cu(1)") && error.contains("\"N\" is undefined"), "{error}");
    }
}
