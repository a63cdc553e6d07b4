//! What the daemon reads from the node: its hosts file, mount table, BTF and runtime's arguments.

use std::{
    ffi::OsStr,
    fs::File,
    os::{
        fd::AsRawFd as _,
        unix::{ffi::OsStrExt as _, fs::FileExt as _},
    },
    sync::LazyLock,
};

use nix::sys::memfd::{MFdFlags, memfd_create};
use pass_common::{
    abi::FIELDS,
    host::{Host, is_host_name},
};

use super::Target;
use crate::{
    agent::{btf::Btf, call::Call, hosts::Hosts, mounts},
    check::seeds,
};

pub const HOSTS: Target = Target {
    name: "hosts",
    share: 1,
    run: hosts,
    seeds: || seeds(["\u{feff}192.0.2.1\tA.test. b # c\r\n::ffff:0.0.0.0 d.test\n::1 b"]),
};

pub const MOUNTS: Target = Target {
    name: "mounts",
    share: 1,
    run: mount_table,
    seeds: || seeds([r"36 35 0:29 / /mnt/a\040b ro,nosuid shared:1 - cgroup2 none rw", "/a b\\"]),
};

pub const BTF: Target = Target { name: "btf", share: 1, run: btf, seeds: || vec![small_btf()] };

pub const OCI: Target = Target {
    name: "oci",
    share: 1,
    run: runtime_call,
    seeds: || seeds(["--root /run/x --log=/l --systemd-cgroup create -b /b --pid-file /p c1"]),
};

/// The path of a file in memory that now holds `content`.
fn as_file(content: &[u8]) -> String {
    static FILE: LazyLock<File> =
        LazyLock::new(|| memfd_create("input", MFdFlags::empty()).unwrap().into());
    FILE.set_len(0).and_then(|()| FILE.write_all_at(content, 0)).unwrap();
    format!("/proc/self/fd/{}", FILE.as_raw_fd())
}

fn hosts(input: &[u8]) -> Option<()> {
    let hosts = Hosts::read(as_file(input).as_ref());
    let Ok(Host::Pattern(any)) = "*".parse() else { unreachable!() };
    assert!(!hosts.addresses("localhost").is_empty());
    for (name, address) in hosts.under(&any) {
        assert!(is_host_name(name) && address == address.to_canonical());
        assert_eq!(hosts.addresses(name).iter().filter(|own| **own == address).count(), 1);
    }
    Some(())
}

fn mount_table(input: &[u8]) -> Option<()> {
    mounts::table_at(&as_file(input)).unwrap();
    // Whoever may mount chooses the mount point, which the kernel writes so.
    let escape = |byte: &u8| match byte {
        b' ' | b'\t' | b'\n' | b'\\' => format!("\\{byte:03o}").into_bytes(),
        _ => vec![*byte],
    };
    let point: Vec<_> = input.iter().flat_map(escape).collect();
    let line = [b"36 35 0:29 / ", &*point, b" rw - tmpfs none rw\n"].concat();
    let [mount] = &mounts::table_at(&as_file(&line)).unwrap()[..] else { panic!("one line") };
    assert_eq!((mount.point.as_os_str().as_bytes(), &*mount.kind), (input, "tmpfs"));
    Some(())
}

/// The first structure that is looked for, with its member inside a union without a name.
fn small_btf() -> Vec<u8> {
    let (owner, member) = FIELDS[0];
    let strings = format!("\0{owner}\0{member}\0bpf_lsm_a\0");
    let (member, hook) = (owner.len() as u32 + 2, strings.len() as u32 - 10);
    let types = [
        &[1, 4 << 24 | 1, 8, 0, 2, 0][..],
        &[0, 5 << 24 | 1, 8, member, 3, 64],
        &[0, 13 << 24 | 1, 0, member, 1],
        &[hook, 12 << 24, 3],
    ]
    .concat();
    let len = 4 * types.len() as u32;
    let header = [0x0001_eb9f, 24, 0, len, len, strings.len() as u32];
    [bytemuck::cast_slice(&header), bytemuck::cast_slice(&types), strings.as_bytes()].concat()
}

fn btf(input: &[u8]) -> Option<()> {
    let btf = Btf::parse(input).ok()?;
    let _ = (btf.has_hook("a"), btf.offsets());
    Some(())
}

fn runtime_call(input: &[u8]) -> Option<()> {
    let words: Vec<_> = input.split(|byte| b" \0".contains(byte)).map(OsStr::from_bytes).collect();
    let call = Call::parse("runtime", words.iter().map(Into::into).collect());
    let _ = (call.id(), call.bundle());
    assert!(!call.verb().starts_with('-'));
    assert!(call.command().unwrap().get_args().eq(words));
    Some(())
}
