//! Reading the log's lines, also while the daemon writes and compresses it.

use std::{
    collections::{HashMap, VecDeque},
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek as _},
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{OPEN, ahead::ReadAhead, index::Index, inflated, segment_file, segment_path, segments};

/// Far above the largest snapshot that the limits allow.
const MAX_LINE: u64 = 1 << 30;
const BUFFER: usize = 256 << 10;
/// Less than this is read before anyone could see a progress bar.
const LONG_READ: u64 = 16 << 20;
/// The oldest segments are opened at once, so that pruning takes none from under a reader.
const HELD: usize = 128;

/// The lines of a log, in order.
pub struct Reader {
    directory: PathBuf,
    ahead: VecDeque<u64>,
    held: HashMap<u64, (File, bool)>,
    /// The last segment that has been listed.
    newest: u64,
    current: Option<Segment>,
    is_wanted: Option<Box<IndexTest>>,
    line: Vec<u8>,
    is_torn: bool,
    progress: ProgressBar,
}

type IndexTest = dyn Fn(&Index) -> bool + Send;

struct Segment {
    start: u64,
    lines: BufReader<Box<dyn Read + Send>>,
    /// Shares its position with `lines`. A compressed segment has none, and never grows.
    plain: Option<File>,
    whole_len: u64,
}

/// Calls `each` with every whole line, in order. Returns whether a partial line ended the log.
pub fn for_each_line(directory: &Path, each: impl FnMut(&str) -> Result<()>) -> Result<bool> {
    Reader::open(directory)?.with_progress().for_each(each)
}

/// A crash tears the last line, and a power cut can also leave zeroes where data had not landed.
/// Both end the lines, and make this return true.
pub fn read_lines(file: impl Read, mut each: impl FnMut(&str) -> Result<()>) -> Result<bool> {
    let (mut reader, mut line) = (BufReader::with_capacity(BUFFER, file), Vec::new());
    while read_line(&mut reader, &mut line)? {
        each(as_text(&line)?)?;
    }
    Ok(!line.is_empty())
}

impl Reader {
    pub fn open(directory: &Path) -> Result<Self> {
        let mut reader = Self {
            directory: directory.into(),
            ahead: VecDeque::new(),
            held: HashMap::new(),
            newest: 0,
            current: None,
            is_wanted: None,
            line: Vec::new(),
            is_torn: false,
            progress: ProgressBar::hidden(),
        };
        reader.refresh()?;
        ensure!(
            !reader.ahead.is_empty(),
            "{} holds no log segment; name the directory that does",
            directory.display()
        );
        for start in reader.ahead.iter().take(HELD) {
            match segment_file(directory, *start) {
                Ok(file) => drop(reader.held.insert(*start, file)),
                // The record of its pruning may be in a segment that is newer than the listing.
                Err(_) if !segments(directory)?.contains(start) => return Self::open(directory),
                Err(_) => {}
            }
        }
        Ok(reader)
    }

    /// Skips the segments that have an index which fails this test.
    pub fn only(self, is_wanted: impl Fn(&Index) -> bool + Send + 'static) -> Self {
        Self { is_wanted: Some(Box::new(is_wanted)), ..self }
    }

    /// Reads the segments from the newest to the oldest, each from its start.
    pub fn newest_first(mut self) -> Self {
        self.ahead.make_contiguous().reverse();
        self
    }

    /// Starts at the segment that is being written, whose snapshot stands for all before it.
    pub fn last_segment(mut self) -> Self {
        self.ahead.drain(..self.ahead.len() - 1).for_each(|start| drop(self.held.remove(&start)));
        self
    }

    /// Draws a bar on standard error, if that is a terminal and the log is long.
    pub fn with_progress(mut self) -> Self {
        let total = self.ahead.iter().map(|start| self.size_of(*start)).sum();
        if total >= LONG_READ {
            let style = ProgressStyle::with_template("Reading the log {wide_bar} {percent}% {eta}");
            self.progress = ProgressBar::new(total)
                .with_style(style.expect("the template is well-formed"))
                .with_finish(ProgressFinish::AndClear);
        }
        self
    }

    /// Takes in the segments that the daemon has started since the last look.
    pub fn refresh(&mut self) -> Result<()> {
        let starts = segments(&self.directory).map_err(|error| {
            let advice = match error.kind() {
                io::ErrorKind::PermissionDenied => "; run this with sudo",
                io::ErrorKind::NotFound => "; the first `pass-agent run` or `daemon` makes it",
                _ => "",
            };
            anyhow::anyhow!("cannot read the log in {}: {error}{advice}", self.directory.display())
        })?;
        self.ahead.extend(starts.into_iter().filter(|start| *start > self.newest));
        self.newest = self.ahead.back().copied().unwrap_or(self.newest);
        Ok(())
    }

    /// `None` at the end of what is written so far. A later call goes on from there.
    pub fn next_line(&mut self) -> Result<Option<&str>> {
        loop {
            if let Some(segment) = &mut self.current {
                let start = segment.start;
                let place = || format!("in segment {start:020}");
                if segment.read(&mut self.line).with_context(place)? {
                    return as_text(&self.line).map(Some).with_context(place);
                }
                self.is_torn = !self.line.is_empty();
            }
            let Some(start) = self.next_wanted() else { return Ok(None) };
            ensure!(
                !self.is_torn || self.segment() > start,
                "the segment before {} is cut off in the middle of a record",
                segment_path(&self.directory, start, OPEN).display()
            );
            let file =
                self.held.remove(&start).map_or_else(|| segment_file(&self.directory, start), Ok);
            let segment = file.and_then(|file| Segment::new(start, file, &self.progress));
            self.current = Some(segment.with_context(|| {
                format!("cannot open segment {start:020}; if it was just pruned, try again")
            })?);
        }
    }

    /// Reads to the end. Returns whether that is a partial line.
    pub fn for_each(mut self, mut each: impl FnMut(&str) -> Result<()>) -> Result<bool> {
        while let Some(line) = self.next_line()? {
            each(line).with_context(|| format!("in segment {:020}", self.segment()))?;
        }
        Ok(self.is_torn)
    }

    fn segment(&self) -> u64 {
        self.current.as_ref().map_or(0, |segment| segment.start)
    }

    fn next_wanted(&mut self) -> Option<u64> {
        while let Some(start) = self.ahead.pop_front() {
            let fails = |test: &IndexTest| {
                Index::open(&self.directory, start).is_some_and(|index| !test(&index))
            };
            if !self.is_wanted.as_deref().is_some_and(fails) {
                return Some(start);
            }
            self.held.remove(&start);
            self.progress.inc(self.size_of(start));
        }
        None
    }

    fn size_of(&self, start: u64) -> u64 {
        super::segment_size(&self.directory, start)
    }
}

impl Segment {
    fn new(
        start: u64,
        (file, is_compressed): (File, bool),
        progress: &ProgressBar,
    ) -> io::Result<Self> {
        let plain = (!is_compressed).then(|| file.try_clone()).transpose()?;
        let mut source = inflated(progress.wrap_read(file), is_compressed);
        if is_compressed {
            source = Box::new(ReadAhead::new(source)?);
        }
        Ok(Self { start, lines: BufReader::with_capacity(BUFFER, source), plain, whole_len: 0 })
    }

    /// A partial line is read again next time: the daemon may finish it, or after a crash replace it.
    fn read(&mut self, line: &mut Vec<u8>) -> Result<bool> {
        let is_whole = read_line(&mut self.lines, line)?;
        if is_whole {
            self.whole_len += line.len() as u64;
        } else if let Some(file) = &mut self.plain {
            self.lines.consume(self.lines.buffer().len());
            file.seek(io::SeekFrom::Start(self.whole_len))?;
        }
        Ok(is_whole)
    }
}

/// Whether `line` is now a whole one. If not, it holds what there was.
fn read_line(reader: &mut impl BufRead, line: &mut Vec<u8>) -> Result<bool> {
    line.clear();
    loop {
        let buffer = reader.fill_buf()?;
        let end = memchr::memchr2(b'\n', 0, buffer);
        let len = end.map_or(buffer.len(), |end| end + 1);
        line.extend_from_slice(&buffer[..len]);
        reader.consume(len);
        ensure!(line.len() as u64 <= MAX_LINE, "a line is longer than 1 GiB");
        if end.is_some() || len == 0 {
            return Ok(line.last() == Some(&b'\n'));
        }
    }
}

fn as_text(line: &[u8]) -> Result<&str> {
    str::from_utf8(&line[..line.len() - 1]).context("a record is not UTF-8 text")
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn more(reader: &mut Reader) -> Vec<String> {
        reader.refresh().unwrap();
        std::iter::from_fn(|| reader.next_line().unwrap().map(String::from)).collect()
    }

    #[test]
    fn pruning_takes_none_of_the_oldest_128_segments_from_a_reader() {
        let read_after_pruning = |count| {
            let directory = tempfile::tempdir().unwrap();
            let path = |start| segment_path(directory.path(), start, OPEN);
            (1..=130).for_each(|start| fs::write(path(start), "line\n").unwrap());
            let (reader, mut lines) = (Reader::open(directory.path()).unwrap(), Vec::new());
            (1..=count).for_each(|start| fs::remove_file(path(start)).unwrap());
            let each = |line: &str| {
                lines.push(line.to_owned());
                Ok(())
            };
            reader.for_each(each).map(|_| lines.len())
        };
        assert_eq!(read_after_pruning(128).unwrap(), 130);
        assert!(read_after_pruning(129).unwrap_err().to_string().contains("try again"));
    }

    #[test]
    fn a_line_has_a_gibibyte_at_most() {
        // One buffer for both, since touching that much memory is what takes the time.
        let (chunk, mut line) = (vec![b'x'; 1 << 20], Vec::with_capacity(1 << 30 | 1));
        let mut read = |end: &'static [u8]| {
            let start: Box<dyn BufRead> = Box::new(&chunk[1..]);
            let text = (1..1024).fold(start, |text, _| Box::new(text.chain(&chunk[..])));
            read_line(&mut text.chain(end), &mut line)
        };
        assert!(read(b"\n").unwrap());
        assert_eq!(read(b"x\n").unwrap_err().to_string(), "a line is longer than 1 GiB");
    }

    #[test]
    fn following_loses_and_doubles_nothing_through_a_crash_and_a_rotation() {
        let directory = tempfile::tempdir().unwrap();
        let write =
            |start, text| fs::write(segment_path(directory.path(), start, OPEN), text).unwrap();
        write(1, "one\ntw");
        let mut reader = Reader::open(directory.path()).unwrap();
        assert_eq!(more(&mut reader), ["one"]);
        write(1, "one\ntwo\ntorn\0\0\n");
        assert_eq!(more(&mut reader), ["two"]);
        write(1, "one\ntwo\nthree\n");
        write(4, "four\n");
        assert_eq!(more(&mut reader), ["three", "four"]);
        assert_eq!(more(&mut reader), [""; 0]);
    }
}
