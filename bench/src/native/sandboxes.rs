//! Starting a command and running a build, beside other sandboxes for files. Each may write one tree.

use std::{
    fs,
    io::{BufRead as _, BufReader, Write as _},
    os::unix::{fs::chown, process::CommandExt as _},
    process::{Child, ChildStdout, Command, Stdio},
};

use anyhow::{Context as _, Result, ensure};

use super::{
    Bench,
    peers::{self, SANDLOCK},
};
use crate::{
    host,
    rounds::{interleave, time},
    table::{BASELINE, Bound::AtMost, OURS, Table},
};

const BUBBLEWRAP: &str = "bubblewrap";
const ROWS: [&str; 4] = [BASELINE, OURS, SANDLOCK, BUBBLEWRAP];
const NOBODY: u32 = 65534;

pub fn run_true(bench: &Bench) -> Result<()> {
    let mut field = Field::new(bench, "run")?;
    let samples =
        interleave(ROWS.len(), |row| (0..2).map(|_| field.time(row, &["true"])).collect())?;
    let table = Table::print(
        "run: `run --landlock -- true`, with the daemon up",
        None,
        ROWS.into_iter().zip(samples),
    );
    table.ratio_target(OURS, SANDLOCK, AtMost(1.0));
    table.ratio_target(OURS, BUBBLEWRAP, AtMost(1.0));
    table.chart("Start of a command");
    Ok(())
}

/// The C half of the `ring` crate, from the start of the sandbox to its end.
pub fn build(bench: &Bench) -> Result<()> {
    const MAKEFILE: &str = "CFLAGS = -O1 -Iinclude -Ipregenerated\n\
        crypto.a: $(patsubst %.c,%.o,$(shell find crypto -name '*.c'))\n\tar rc $@ $^\n";
    let (mut field, sources) = (Field::new(bench, "build")?, bench.args.sources.as_ref());
    let sources = sources.context("give the sources of the crate `ring` with --sources")?;
    host::output(Command::new("cp").arg("-rT").arg(sources).arg(&field.tree))?;
    fs::write(format!("{}/Makefile", field.tree), MAKEFILE)?;
    host::output(Command::new("chown").args(["-R", "nobody", &field.tree]))?;
    let (tree, temporary) = (field.tree.clone(), format!("TMPDIR={}", field.tree));
    let make = ["env", &temporary, "make", "--silent", "--always-make", "-j2", "-C", &tree];
    let samples = interleave(ROWS.len(), |row| Ok(vec![field.time(row, &make)?]))?;
    let table = Table::print(
        "build: `make -j2` of ring's C files, under --landlock",
        None,
        ROWS.into_iter().zip(samples),
    );
    table.ratio_target(OURS, BASELINE, AtMost(1.03));
    Ok(())
}

struct Field<'a> {
    bench: &'a Bench,
    tree: String,
    sandlock: Child,
    times: BufReader<ChildStdout>,
}

impl<'a> Field<'a> {
    /// Each sandbox must write in the tree, and fail to write beside it.
    fn new(bench: &'a Bench, name: &str) -> Result<Self> {
        // Sandlock is timed inside a warm Python, so it alone pays for no process of its own.
        const SERVE: &str = "
import ctypes, json, os, sys, time, sandlock
os.setgroups([]); os.setgid(65534); os.setuid(65534); os.environ['PATH'] = sys.argv[2]
ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, which setuid has cleared
paths = list(filter(os.path.exists, ['/usr', '/lib', '/lib64', '/bin', '/etc']))
for line in sys.stdin:
    start = time.perf_counter()
    result = sandlock.Sandbox(fs_readable=paths, fs_writable=[sys.argv[1], '/dev/null']).run(json.loads(line))
    print(time.perf_counter() - start if result.success else result, flush=True)";
        let [tree, beside] =
            ["tree", "beside"].map(|part| format!("{}/{name}-{part}", bench.lab.dir().display()));
        for directory in [&tree, &beside] {
            fs::create_dir(directory)?;
            chown(directory, Some(NOBODY), Some(NOBODY))?;
        }
        let package = bench.args.sandlock.as_ref().context("Sandlock is not installed")?;
        let mut python = peers::python(package, SERVE);
        let mut sandlock =
            python.args([&tree, PATH]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let times = BufReader::new(sandlock.stdout.take().expect("it is piped"));
        let mut field = Self { bench, tree: tree.clone(), sandlock, times };
        for (row, name) in ROWS.iter().enumerate().rev() {
            field
                .time(row, &["touch", &format!("{tree}/{row}")])
                .with_context(|| format!("under {name}"))?;
            let _ = field.time(row, &["touch", &format!("{beside}/{row}")]);
            ensure!(
                fs::exists(format!("{beside}/{row}"))? == (row == 0),
                "{name} does not hold the tree's bounds"
            );
        }
        Ok(field)
    }

    fn time(&mut self, row: usize, words: &[&str]) -> Result<f64> {
        let tree = &self.tree;
        let mut command = match ROWS[row] {
            OURS => {
                self.bench.node.command(&format!("run --landlock --user nobody --write {tree} --"))
            }
            BUBBLEWRAP => {
                let flags = format!(
                    "--unshare-all --ro-bind / / --dev /dev --proc /proc --bind {tree} {tree}"
                );
                let mut command = Command::new("bwrap");
                command.args(flags.split(' '));
                command
            }
            SANDLOCK => {
                let (jobs, mut line) =
                    (self.sandlock.stdin.as_mut().expect("it is piped"), String::new());
                jobs.write_all(format!("{}\n", serde_json::to_string(words)?).as_bytes())?;
                self.times.read_line(&mut line)?;
                return line.trim().parse().ok().with_context(|| format!("Sandlock said: {line}"));
            }
            _ => Command::new(words[0]),
        };
        if ROWS[row] != OURS {
            command.uid(NOBODY).gid(NOBODY);
        }
        command.env("PATH", PATH).args(&words[usize::from(ROWS[row] == BASELINE)..]);
        Ok(time(|| host::output(&mut command))?.0)
    }
}

const PATH: &str = "/usr/bin:/bin";

impl Drop for Field<'_> {
    fn drop(&mut self) {
        let _ = self.sandlock.wait();
    }
}
