//! Crafted ClientHellos, for servers that only record.

pub const CHANGE_CIPHER_SPEC: &[u8] = &[20, 3, 3, 0, 1, 1];

/// One record with a hello for `name`.
pub fn hello(name: &str) -> Vec<u8> {
    record(22, &message(&[server_names(&[name])]))
}

pub fn record(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind, 3, 3][..], &sized(2, body)].concat()
}

/// Handshake messages cut into records of `size` bytes.
pub fn records(messages: &[u8], size: usize) -> Vec<u8> {
    messages.chunks(size).flat_map(|chunk| record(22, chunk)).collect()
}

/// A hello without its record.
pub fn message(extensions: &[Vec<u8>]) -> Vec<u8> {
    let fixed = [&[3, 3][..], &[7; 32], &[0, 0, 2, 0x13, 1, 1, 0]].concat();
    [vec![1], sized(3, &[fixed, sized(2, &extensions.concat())].concat())].concat()
}

pub fn extension(kind: u16, body: &[u8]) -> Vec<u8> {
    [&kind.to_be_bytes()[..], &sized(2, body)].concat()
}

pub fn server_names(names: &[&str]) -> Vec<u8> {
    let entries = names.iter().flat_map(|name| [vec![0], sized(2, name.as_bytes())].concat());
    extension(0, &sized(2, &entries.collect::<Vec<_>>()))
}

fn sized(width: usize, body: &[u8]) -> Vec<u8> {
    [&body.len().to_be_bytes()[size_of::<usize>() - width..], body].concat()
}
