//! The work on files, which runs inside a worker, and the tree that it is done in.

use std::{
    fs::{self, File, OpenOptions},
    process::Command,
};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{
    host,
    rounds::{Samples, repeat},
};

/// The guest's ext4 disk.
pub const DISK: &str = "/run/disk";
/// The tree that the session may write.
pub const TREE: &str = "/run/disk/tree";
/// Under emulation, reading the clock costs a good part of an open, so opens are timed together.
pub const BATCH: usize = 16;

/// As deep as a source file lies, because a grant is found by walking up from the file.
const OPENED: &str = "/run/disk/tree/project/src/module/file";
const C_FILES: usize = 4;
const TRACKED_FILES: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Job {
    OpenForWriting,
    OpenForReading,
    Build,
    Checkout,
    /// Must fail in the session.
    WriteElsewhere,
}

impl Job {
    pub fn is_open(self) -> bool {
        matches!(self, Self::OpenForWriting | Self::OpenForReading)
    }

    pub fn run(self) -> Result<Samples> {
        match self {
            Self::OpenForWriting => opens(File::options().write(true)),
            Self::OpenForReading => opens(File::options().read(true)),
            Self::Build => repeat(1, || tool("project", "make --always-make")),
            Self::Checkout => repeat(4, || tool("repository", "git checkout -q -")),
            Self::WriteElsewhere => repeat(1, || File::create(format!("{DISK}/elsewhere"))),
        }
    }
}

/// Makes the tree, and runs each tool once so that no round pays for a cold cache.
pub fn prepare() -> Result<()> {
    write(OPENED, "")?;
    fs::create_dir(format!("{TREE}/tmp"))?;
    write_project()?;
    fs::create_dir(format!("{TREE}/repository"))?;
    tool("repository", "git init -q")?;
    for branch in ["one", "two"] {
        tool("repository", &format!("git checkout -q -b {branch}"))?;
        for number in 0..TRACKED_FILES {
            let text = format!("line of file {number} on branch {branch}\n").repeat(100);
            write(&format!("{TREE}/repository/part-{}/{number}.txt", number % 10), &text)?;
        }
        tool("repository", "git add .")?;
        tool(
            "repository",
            "git -c user.name=Bench -c user.email=bench@example.com commit -qm Add",
        )?;
    }
    tool("repository", "git checkout -q one")?;
    Job::Build.run().map(drop)
}

fn write_project() -> Result<()> {
    let (mut objects, mut declared, mut calls) = (String::new(), String::new(), String::new());
    for n in 0..C_FILES {
        let source = format!(
            "#include <stdio.h>\n#include <string.h>\n\
            int part{n}(const char *text) {{\n\
                int sum = {n};\n\
                for (size_t i = 0; i < strlen(text); i++) sum = sum % 9973 * 31 + text[i];\n\
                return printf(\"%d\\n\", sum);\n\
            }}\n"
        );
        write(&format!("{TREE}/project/src/part{n}.c"), &source)?;
        objects += &format!(" src/part{n}.o");
        declared += &format!("int part{n}(const char *);\n");
        calls += &format!("part{n}(words[0]);\n");
    }
    let main = format!("{declared}int main(int count, char **words) {{\n{calls}}}\n");
    write(&format!("{TREE}/project/src/main.c"), &main)?;
    let rules = format!("CC = gcc\nCFLAGS = -O1\napp: src/main.o{objects}\n\t$(CC) -o $@ $^\n");
    write(&format!("{TREE}/project/Makefile"), &rules)
}

fn opens(options: &OpenOptions) -> Result<Samples> {
    let batch = || (0..BATCH).try_for_each(|_| options.open(OPENED).map(drop));
    repeat(5, batch)?;
    Ok(repeat(100, batch)?.into_iter().map(|time| time / BATCH as f64).collect())
}

/// Runs with the same environment in a session and out of one, temporary directory included.
fn tool(directory: &str, words: &str) -> Result<String> {
    let mut words = words.split(' ');
    let mut command = Command::new(words.next().unwrap_or_default());
    command.env_clear().env("PATH", "/usr/bin:/bin").env("TMPDIR", format!("{TREE}/tmp"));
    host::output(command.args(words).current_dir(format!("{TREE}/{directory}")))
}

fn write(path: &str, text: &str) -> Result<()> {
    fs::create_dir_all(path.rsplit_once('/').map_or(".", |(directory, _)| directory))?;
    Ok(fs::write(path, text)?)
}
