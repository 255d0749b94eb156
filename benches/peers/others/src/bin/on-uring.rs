//! The io_uring floor: one ring with no runtime.
//!
//! Accepts and receives are multishot, and a turn's sends are submitted together. Each reply is
//! copied once, out of the buffer ring. Only the load bounds the replies that wait to be sent.

use std::net::TcpStream;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::atomic::{AtomicU16, Ordering::Release};
use std::{io, mem};

use contestant::{Job, Order, server};
use io_uring::types::{BufRingEntry, Fd};
use io_uring::{IoUring, cqueue, opcode, squeue};
use slab::Slab;

// The low two bits of a completion's user data. The rest is the connection's key.
const ACCEPT: u64 = 0;
const RECEIVE: u64 = 1;
const SEND: u64 = 2;

fn main() {
    contestant::run(|order| match order.job {
        Job::Echo => serve(&order, |connection, bytes| {
            connection.unsent.extend_from_slice(bytes);
            Ok(())
        }),
        Job::Lines => serve(&order, |connection, bytes| {
            server::copy_lines(bytes, &mut connection.partial_line, &mut connection.unsent)
        }),
        _ => order.unsupported(),
    })
}

struct Connection {
    stream: TcpStream,
    receiving: bool,
    /// What the kernel is sending. Empty unless a send is in flight, and untouched while one is.
    sending: Vec<u8>,
    unsent: Vec<u8>,
    partial_line: Vec<u8>,
}

fn serve(
    order: &Order,
    respond: impl Fn(&mut Connection, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let listener = server::listen()?;
    // Never dropped, so that an early return frees nothing that the kernel is sending.
    let mut connections = mem::ManuallyDrop::new(Slab::<Connection>::new());
    let mut ring = IoUring::builder()
        .setup_single_issuer()
        .setup_defer_taskrun()
        .setup_cqsize(16 * 1024)
        .build(1024)?;
    let mut buffers = Buffers::register(&ring, order.size)?;
    let accept = opcode::AcceptMulti::new(Fd(listener.as_raw_fd())).build();
    let accept = accept.user_data(ACCEPT);
    push(&mut ring, &accept)?;
    server::announce(listener.local_addr()?);

    let mut completions = Vec::<cqueue::Entry>::new();
    loop {
        match ring.submit_and_wait(1) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            submitted => submitted?,
        };
        completions.extend(ring.completion());
        for completion in completions.drain(..) {
            let (result, flags) = (completion.result(), completion.flags());
            let key = (completion.user_data() >> 2) as usize;
            match completion.user_data() & 3 {
                ACCEPT if result < 0 => return Err(io::Error::from_raw_os_error(-result)),
                ACCEPT => {
                    // SAFETY: an accept gives a new descriptor, which nothing else owns.
                    let stream = unsafe { TcpStream::from_raw_fd(result) };
                    stream.set_nodelay(true)?;
                    push(&mut ring, &receive(&stream, connections.vacant_key()))?;
                    connections.insert(Connection {
                        stream,
                        receiving: true,
                        sending: Vec::new(),
                        unsent: Vec::new(),
                        partial_line: Vec::new(),
                    });
                    if !cqueue::more(flags) {
                        push(&mut ring, &accept)?;
                    }
                    continue;
                }
                RECEIVE => {
                    let connection = &mut connections[key];
                    if let Some(id) = cqueue::buffer_select(flags) {
                        respond(connection, buffers.filled(id, result.max(0) as usize))?;
                        buffers.provide(id);
                    }
                    connection.receiving = result > 0 || result == -libc::ENOBUFS;
                    if connection.receiving && !cqueue::more(flags) {
                        push(&mut ring, &receive(&connection.stream, key))?;
                    }
                }
                // With `MSG_WAITALL` a send falls short only on an error, which ends the receive.
                _ => connections[key].sending.clear(),
            }
            let connection = &mut connections[key];
            if connection.sending.is_empty() && !connection.unsent.is_empty() {
                push(&mut ring, &send(connection, key))?;
            } else if connection.sending.is_empty() && !connection.receiving {
                connections.remove(key);
            }
        }
    }
}

fn receive(stream: &TcpStream, key: usize) -> squeue::Entry {
    let entry = opcode::RecvMulti::new(Fd(stream.as_raw_fd()), Buffers::GROUP).build();
    entry.user_data((key as u64) << 2 | RECEIVE)
}

fn send(connection: &mut Connection, key: usize) -> squeue::Entry {
    mem::swap(&mut connection.sending, &mut connection.unsent);
    let (socket, bytes) = (Fd(connection.stream.as_raw_fd()), &connection.sending);
    opcode::Send::new(socket, bytes.as_ptr(), bytes.len() as u32)
        .flags(libc::MSG_WAITALL | libc::MSG_NOSIGNAL)
        .build()
        .user_data((key as u64) << 2 | SEND)
}

fn push(ring: &mut IoUring, entry: &squeue::Entry) -> io::Result<()> {
    // SAFETY: a connection keeps its socket and its `sending` until its last completion.
    while unsafe { ring.submission().push(entry) }.is_err() {
        ring.submit()?;
    }
    Ok(())
}

/// The buffers that the kernel receives into. Their memory is never freed.
struct Buffers {
    entries: *mut BufRingEntry,
    memory: *mut u8,
    size: usize,
    count: u16,
    tail: u16,
}

impl Buffers {
    const GROUP: u16 = 0;
    const MOST: usize = 256;

    fn register(ring: &IoUring, size: usize) -> io::Result<Self> {
        #[repr(align(4096))]
        struct Page(#[expect(dead_code)] [u8; Buffers::MOST * size_of::<BufRingEntry>()]);

        // The kernel takes the buffers in turn, so more than a MiB would only spill the cache.
        let count = ((1 << 20) / size).next_power_of_two().min(Self::MOST);
        let mut buffers = Self {
            entries: Box::into_raw(Box::new(Page([0; _]))).cast(),
            memory: vec![0; count * size].leak().as_mut_ptr(),
            size,
            count: count as u16,
            tail: 0,
        };
        let (submitter, entries) = (ring.submitter(), buffers.entries as u64);
        // SAFETY: the entries fill an aligned page, which lives as long as the process.
        unsafe { submitter.register_buf_ring_with_flags(entries, buffers.count, Self::GROUP, 0)? };
        (0..buffers.count).for_each(|id| buffers.provide(id));
        Ok(buffers)
    }

    fn start(&self, id: u16) -> *mut u8 {
        self.memory.wrapping_add(usize::from(id) * self.size)
    }

    fn filled(&self, id: u16, length: usize) -> &[u8] {
        // SAFETY: a completion gave `id` and `length`, and the kernel leaves that buffer alone
        // until `provide`, which ends this borrow.
        unsafe { std::slice::from_raw_parts(self.start(id), length) }
    }

    fn provide(&mut self, id: u16) {
        // SAFETY: the index is within the page, and the kernel reads no entry beyond the tail.
        let entry = unsafe { &mut *self.entries.add(usize::from(self.tail & (self.count - 1))) };
        entry.set_addr(self.start(id) as u64);
        entry.set_len(self.size as u32);
        entry.set_bid(id);
        self.tail = self.tail.wrapping_add(1);
        // SAFETY: the tail is an aligned field of the first entry, which only this thread writes.
        let tail = unsafe { AtomicU16::from_ptr(BufRingEntry::tail(self.entries).cast_mut()) };
        // Release pairs with the kernel's acquiring load of the tail.
        tail.store(self.tail, Release);
    }
}
