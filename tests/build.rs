//! Lists the README and each of the client's guides for `guides.rs`, so that no page goes untested.

use std::{env, fs, io, path::PathBuf};

fn main() -> io::Result<()> {
    const GUIDES: &str = "../crates/tower-http-retry/docs";
    println!("cargo::rerun-if-changed={GUIDES}");
    let root = env::current_dir()?;
    let mut pages = vec![root.join("../README.md")];
    for entry in fs::read_dir(root.join(GUIDES))? {
        pages.push(entry?.path());
    }
    pages.retain(|page| page.extension().is_some_and(|extension| extension == "md"));

    let mut modules = String::new();
    for page in pages {
        let name = page.file_stem().unwrap_or_default().to_string_lossy();
        let name = name.to_lowercase().replace('-', "_");
        modules += &format!("#[doc = include_str!({page:?})] mod {name}_page {{}}\n");
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    fs::write(out.join("pages.rs"), modules)
}
