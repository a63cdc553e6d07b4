//! Requests that no pass allows. The LSM programs refuse them, and so does `--landlock`'s filter.

/// TIOCSTI, TIOCLINUX, TIOCCONS and TIOCSETD: typing into a terminal, or changing what it is.
pub const TERMINAL_IOCTLS: [u32; 4] = [0x5412, 0x541c, 0x541d, 0x5423];

/// The lower halves of those with which btrfs makes, removes and sends snapshots. A snapshot's files
/// are new ones, which no protection reaches.
pub const SNAPSHOT_IOCTLS: [u32; 5] = [0x9401, 0x940f, 0x9417, 0x9426, 0x943f];

/// The levels and names of the socket options that join a multicast or anycast group, for IPv4 and
/// IPv6. The kernel itself then sends packets, which pass no egress program.
pub const GROUP_JOINS: [(u32, [u32; 4]); 2] = [(0, [35, 39, 42, 46]), (41, [20, 27, 42, 46])];
