//! Everything that is compiled for the kernel. A module imports only from those above it.
//!
//! A chain of calls may use 512 bytes of stack in all, which is what the `inline` attributes are for.

/// Declares a function that the verifier checks once, and not again for each way to reach it, which
/// makes loading many times faster. Before the `;` stand the types that it borrows, after it numbers.
/// It cannot take a pointer into the kernel, and its result is a number.
macro_rules! verified_once {
    ($($(#[$doc:meta])* $vis:vis fn $name:ident($($borrowed:ident: $kind:ty),*; $($number:ident),*) $body:block)*) => {$(
        $(#[$doc])*
        #[unsafe(no_mangle)]
        #[inline(never)]
        $vis extern "C" fn $name($($borrowed: *mut $kind,)* $($number: u64),*) -> u64 {
            // SAFETY: each caller passes a reference. The verifier still wants the check for null.
            $(let Some($borrowed) = (unsafe { $borrowed.as_mut() }) else { return u64::MAX };)*
            $body
        }
    )*};
}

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
