//! Each kernel program earns its place. The suite keeps the table whole, and `cargo xtask hooks`
//! proves it.

mod check;
mod table;

use pass_tests::{Test, guest, test};

pub use self::check::check;
use self::table::{NEEDS, TOO_NEW};

pub fn tests() -> Vec<Test> {
    vec![
        test(table_has_every_program_once).on_any_kernel(),
        test(docs_name_each_program_with_its_test).on_any_kernel(),
    ]
}

fn table_has_every_program_once() {
    let mut listed: Vec<_> =
        NEEDS.iter().flat_map(|(_, programs)| *programs).chain(TOO_NEW).copied().collect();
    listed.sort_unstable();
    let embedded = Vec::from_iter(guest::embedded_programs());
    for program in &embedded {
        assert!(listed.contains(&&**program), "the table names no test for {program}");
    }
    assert_eq!(listed, embedded);
    let tests = super::all();
    for (name, _) in NEEDS {
        find(&tests, name);
    }
}

fn docs_name_each_program_with_its_test() {
    let page = include_str!("../../../../docs/hooks.md");
    for (test, programs) in NEEDS {
        for program in *programs {
            let names = [program, test].map(|name| format!("`{name}`"));
            let is_named = page.lines().any(|row| names.iter().all(|name| row.contains(name)));
            assert!(is_named, "docs/hooks.md has no row with both of {names:?}");
        }
    }
}

/// The first test whose function has this name. Its twins under `--landlock` come later.
fn find<'a>(tests: &'a [Test], function: &str) -> &'a Test {
    let test = tests.iter().find(|test| test.name.rsplit("::").next() == Some(function));
    test.unwrap_or_else(|| panic!("no test {function}"))
}
