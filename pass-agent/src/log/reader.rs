//! Reading the log's lines, also while the daemon writes and compresses it.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use anyhow::{Context as _, Result, ensure};
use flate2::read::GzDecoder;

use super::{CLOSED, OPEN, segment_path, segments};

/// Far above the largest snapshot that the limits allow.
const MAX_LINE: u64 = 1 << 30;

/// Calls `each` with every whole line, in order. Returns whether a partial line ended the log.
pub fn for_each_line(directory: &Path, mut each: impl FnMut(&str) -> Result<()>) -> Result<bool> {
    let starts = segments(directory)
        .with_context(|| format!("cannot read the log in {}", directory.display()))?;
    ensure!(
        !starts.is_empty(),
        "{} holds no log segment; name the directory that does",
        directory.display()
    );
    let mut torn = false;
    for start in starts {
        let plain = segment_path(directory, start, OPEN);
        ensure!(
            !torn,
            "the segment before {} is cut off in the middle of a record",
            plain.display()
        );
        let file: Box<dyn Read> = match File::open(&plain) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Box::new(GzDecoder::new(File::open(segment_path(directory, start, CLOSED))?))
            }
            file => Box::new(file?),
        };
        torn = read_lines(file, &mut each).with_context(|| format!("in segment {start:020}"))?;
    }
    Ok(torn)
}

/// A crash tears the last line, and a power cut can also leave zeroes where data had not landed.
/// Both end the lines, and make this return true.
pub fn read_lines(file: impl Read, mut each: impl FnMut(&str) -> Result<()>) -> Result<bool> {
    let (mut reader, mut line) = (BufReader::with_capacity(256 << 10, file), Vec::new());
    loop {
        line.clear();
        let len = reader.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)?;
        ensure!((len as u64) < MAX_LINE, "a line is longer than 1 GiB");
        match line.strip_suffix(b"\n").filter(|line| !line.contains(&0)) {
            Some(line) => each(str::from_utf8(line).context("a record is not UTF-8 text")?)?,
            None => return Ok(len != 0),
        }
    }
}
