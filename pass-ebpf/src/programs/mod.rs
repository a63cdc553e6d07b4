//! Everything that is compiled for the kernel. A module imports only from those above it.
//!
//! A chain of calls may use 512 bytes of stack in all, which is what the `inline` attributes are for.

mod sys;

mod maps;

mod report;

mod gate;

mod net;

mod lsm;

/// The kernel lends LSM hooks only to programs under a GPL-compatible licence.
#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier rejects this loop, so a program that can panic does not load.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
