//! Compiles the C++ shim and links the CUDA half of libtorch.

use std::path::PathBuf;

fn main() {
    let torch_lib = std::env::var_os("DEP_TCH_LIBTORCH_LIB").map(PathBuf::from);
    let torch_lib = torch_lib.and_then(|path| path.canonicalize().ok());
    let torch_lib = torch_lib.expect("libtorch is missing: run scripts/setup");
    let torch = torch_lib.parent().expect("lib/ lies in the wheel's folder");
    let cuda_headers = torch.with_file_name("nvidia").join("cu13/include");
    // What `scripts/setup` links for a torch that it did not install itself.
    let more_headers = PathBuf::from("../.cuda-headers");

    println!("cargo::rerun-if-changed=src/sys/shim.cpp");
    let mut shim = cc::Build::new();
    for headers in [torch.join("include"), cuda_headers, more_headers] {
        shim.flag("-isystem").flag(headers);
    }
    shim.cpp(true).std("c++20").opt_level(1).file("src/sys/shim.cpp").compile("crynux_shim");

    // Without `--no-as-needed` the linker drops these, and CUDA then seems to be absent.
    println!("cargo::rustc-link-arg=-Wl,--no-as-needed,-ltorch_cuda,-lc10_cuda");
    // A rank that is installed away from its checkout has a link to libtorch beside it.
    println!("cargo::rerun-if-env-changed=CRYNUX_RANK_RELOCATABLE");
    let relocatable = std::env::var_os("CRYNUX_RANK_RELOCATABLE").is_some();
    let libraries = if relocatable { "$ORIGIN/libtorch/lib".into() } else { torch_lib };
    println!("cargo::rustc-link-arg=-Wl,-rpath,{}", libraries.display());
}
