//! Reading on another thread, so that inflating a segment and working on its lines take two cores.

use std::{
    io::{self, Read},
    sync::mpsc::{Receiver, sync_channel},
    thread,
};

const CHUNK: u64 = 256 << 10;

pub struct ReadAhead {
    chunks: Receiver<io::Result<Vec<u8>>>,
    current: io::Cursor<Vec<u8>>,
}

impl ReadAhead {
    /// The thread ends with the source, at its first error, or when this is dropped.
    pub fn new(mut source: impl Read + Send + 'static) -> io::Result<Self> {
        let (sender, chunks) = sync_channel(8);
        thread::Builder::new().spawn(move || {
            loop {
                let mut chunk = Vec::with_capacity(CHUNK as usize);
                let read = source.by_ref().take(CHUNK).read_to_end(&mut chunk);
                // What came before an error is still handed on.
                let is_wanted = chunk.is_empty() || sender.send(Ok(chunk)).is_ok();
                match read {
                    Ok(1..) if is_wanted => {}
                    Ok(_) => return,
                    Err(error) => return drop(sender.send(Err(error))),
                }
            }
        })?;
        Ok(Self { chunks, current: io::Cursor::default() })
    }
}

impl Read for ReadAhead {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.position() == self.current.get_ref().len() as u64
            && let Ok(chunk) = self.chunks.recv()
        {
            self.current = io::Cursor::new(chunk?);
        }
        self.current.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_bytes_come_in_order_and_then_the_error() {
        let bytes: Vec<u8> = (0..700_001_u32).map(|number| (number % 251) as u8).collect();
        let broken = flate2::read::GzDecoder::new(&b"this is not compressed"[..]);
        let (mut ahead, mut read) =
            (ReadAhead::new(io::Cursor::new(bytes.clone()).chain(broken)).unwrap(), Vec::new());
        assert!(ahead.read_to_end(&mut read).is_err() && read == bytes);
    }
}
