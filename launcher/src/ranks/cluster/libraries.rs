//! Checks that all machines compute with the same library versions, as their ranks report them.

use crynux_protocol::message::{LoadedLibrary, Runtime};

/// The machine and library versions of the first rank to open its device. Every replica must match
/// them, and so must a machine that replaces a lost one.
#[derive(Default)]
pub struct Libraries(Option<(String, Vec<String>)>);

impl Libraries {
    /// The libraries' paths may differ, and so may the driver, which does no arithmetic.
    pub fn check(&mut self, machine: &str, runtime: &Runtime) -> Result<(), String> {
        let computing = runtime.libraries.iter().filter(|it| it.name != LoadedLibrary::DRIVER);
        let own = Vec::from_iter(computing.map(|it| format!("{} {}", it.name, it.version)));
        let (first, wanted) = self.0.get_or_insert_with(|| (machine.into(), own.clone()));
        if first == machine || *wanted == own {
            return Ok(());
        }
        let [own, wanted] = [&own, wanted].map(|versions| versions.join(" and "));
        Err(format!("{machine} has {own}, but {first} has {wanted}; they must be the same"))
    }
}

#[cfg(test)]
mod tests {
    use crynux_protocol::message::Device;

    use super::*;

    #[test]
    fn only_versions_that_compute_must_be_equal() {
        let mut libraries = Libraries::default();
        let mut check = |machine, nccl, driver, path: &str| {
            let library = |(name, version): (&str, &str)| LoadedLibrary {
                name: name.into(),
                version: version.into(),
                path: path.into(),
            };
            let loaded = [("NCCL", nccl), (LoadedLibrary::DRIVER, driver)].map(library).into();
            libraries.check(
                machine,
                &Runtime {
                    has_peer_access: false,
                    device: Device::Cpu { threads: 1 },
                    libraries: loaded,
                },
            )
        };
        assert_eq!(check("a", "2.28", "13.0", "/here"), Ok(()));
        assert_eq!(check("b", "2.28", "13.1", "/there"), Ok(()));
        let rejection = check("c", "2.29", "13.0", "/here").unwrap_err();
        assert_eq!(rejection, "c has NCCL 2.29, but a has NCCL 2.28; they must be the same");
    }
}
