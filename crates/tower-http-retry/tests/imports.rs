//! Each folder of the crate uses only those that `lib.rs` lists before it.

use std::{fs, path::Path};

/// The code of a folder, without comments.
fn code(folder: &Path) -> String {
    let mut all = String::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            all += &code(&path);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(path).unwrap();
            all.extend(text.lines().filter(|line| !line.trim().starts_with("//")));
        }
    }
    all
}

/// The first name of each path in what follows a `crate::`.
fn first_names(tree: &str) -> Vec<&str> {
    let name = |text: &'_ str| text.find(|c: char| !c.is_alphanumeric() && c != '_');
    let (mut depth, mut starts) = (0, Vec::new());
    for (at, character) in tree.char_indices() {
        depth += i32::from(character == '{') - i32::from(character == '}');
        match (depth, character) {
            (0, '}') => break,
            (0, _) => return vec![&tree[..name(tree).unwrap()]],
            (1, '{' | ',') => starts.push(tree[at + 1..].trim_start()),
            _ => {}
        }
    }
    let names = starts.into_iter().map(|text| &text[..name(text).unwrap()]);
    names.filter(|name| !name.is_empty()).collect()
}

#[test]
fn imports_run_one_way() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let lib = fs::read_to_string(source.join("lib.rs")).unwrap();
    let folders: Vec<_> = lib
        .lines()
        .filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';'))
        .collect();
    assert!(folders.len() > 5);
    for (index, folder) in folders.iter().enumerate() {
        let code = code(&source.join(folder));
        for used in code.split("crate::").skip(1).flat_map(first_names) {
            assert!(
                folders[..=index].contains(&used),
                "`{folder}` uses `{used}`"
            );
        }
    }
}
