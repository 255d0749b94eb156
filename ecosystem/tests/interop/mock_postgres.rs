//! Enough of a PostgreSQL server to run `SELECT upper($1)` for one client.

use std::io::{self, Read, Write};
use std::net::TcpStream;

const TEXT_TYPE: [u8; 4] = 25u32.to_be_bytes();

/// Returns when the client has sent Terminate.
pub(crate) fn serve(mut client: TcpStream) -> io::Result<()> {
    let _startup = read_body(&mut client)?;
    send(&mut client, b'R', &[&[0; 4]])?;
    send(&mut client, b'Z', &[b"I"])?;
    let mut parameter = Vec::new();
    loop {
        let mut tag = [0];
        client.read_exact(&mut tag)?;
        let body = read_body(&mut client)?;
        match &tag {
            b"P" => send(&mut client, b'1', &[])?,
            b"D" => {
                send(&mut client, b't', &[&[0, 1], &TEXT_TYPE])?;
                send(
                    &mut client,
                    b'T',
                    &[
                        &[0, 1],
                        b"upper\0",
                        &[0; 6],
                        &TEXT_TYPE,
                        &[0xff; 6],
                        &[0; 2],
                    ],
                )?;
            }
            b"B" => {
                // Two names, one format and a count come first, and one format last.
                let after_names = body.splitn(3, |byte| *byte == 0).last().unwrap();
                parameter = after_names[10..after_names.len() - 4].to_ascii_uppercase();
                send(&mut client, b'2', &[])?;
            }
            b"E" => {
                send(
                    &mut client,
                    b'D',
                    &[&[0, 1], &(parameter.len() as u32).to_be_bytes(), &parameter],
                )?;
                send(&mut client, b'C', &[b"SELECT 1\0"])?;
            }
            b"C" => send(&mut client, b'3', &[])?,
            b"S" => send(&mut client, b'Z', &[b"I"])?,
            b"X" => return Ok(()),
            other => panic!("unexpected message {other:?}"),
        }
    }
}

fn read_body(client: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut len = [0; 4];
    client.read_exact(&mut len)?;
    let mut body = vec![0; u32::from_be_bytes(len) as usize - 4];
    client.read_exact(&mut body)?;
    Ok(body)
}

fn send(client: &mut TcpStream, tag: u8, fields: &[&[u8]]) -> io::Result<()> {
    let body = fields.concat();
    client.write_all(&[&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), &body].concat())
}
