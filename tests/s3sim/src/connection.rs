//! Blocking HTTP/1.1 on one TCP connection, including S3's `aws-chunked` request bodies.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use chrono::Utc;

use crate::blob::Blob;
use crate::message::{FieldMap, Request, Response, format_http_date};

/// Bodies are transferred and rate-limited in chunks of at most this length.
const TRANSFER_CHUNK_LEN: usize = 256 << 10;
/// In a benchmark, the bucket `sink` stores only the length and CRC-32 of a longer output, so it uses no memory.
const MAX_SINK_BODY_LEN: u64 = 64 << 10;
const MAX_HEADER_COUNT: usize = 96;

pub struct Connection {
    socket: BufReader<TcpStream>,
    read_buffer: Vec<u8>,
}

impl Connection {
    pub fn new(socket: TcpStream) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        Ok(Self { socket: BufReader::with_capacity(16 << 10, socket), read_buffer: vec![0; TRANSFER_CHUNK_LEN] })
    }

    /// Reads the request line and the headers. Returns `None` if the client closed the connection.
    pub fn read_request_head(&mut self) -> io::Result<Option<Request>> {
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            if self.socket.read_until(b'\n', &mut head)? == 0 {
                return Ok(None);
            }
        }
        let mut header_buffer = [httparse::EMPTY_HEADER; MAX_HEADER_COUNT];
        let mut parsed = httparse::Request::new(&mut header_buffer);
        parsed.parse(&head).map_err(io::Error::other)?;
        let to_field =
            |header: &httparse::Header| (header.name.to_lowercase(), String::from_utf8_lossy(header.value).into());
        let headers = parsed.headers.iter().map(to_field).collect();
        Ok(Some(Request::new(parsed.method.unwrap_or_default(), parsed.path.unwrap_or("/"), headers)))
    }

    /// Reads the body and the trailers into `request`, and calls `on_transfer` with the length of each chunk.
    pub fn read_request_body(
        &mut self,
        request: &mut Request,
        is_benchmark: bool,
        mut on_transfer: impl FnMut(usize),
    ) -> io::Result<()> {
        if request.get_header("expect").is_some() {
            self.socket.get_mut().write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
        }
        let parse_length = |name| request.get_header(name).and_then(|value| value.parse::<u64>().ok());
        let content_len = parse_length("content-length").unwrap_or(0);
        let aws_chunked_len = parse_length("x-amz-decoded-content-length");
        let declared_len = aws_chunked_len.unwrap_or(content_len);
        let is_output = request.method == "PUT" && !request.key.contains("_s3unpack");
        let discards_bytes = is_benchmark && request.bucket == "sink" && is_output && declared_len > MAX_SINK_BODY_LEN;

        let mut http_trailers = FieldMap::new();
        let mut http_body: Box<dyn BufRead> = match request.get_header("transfer-encoding") {
            Some(_) => Box::new(BufReader::new(ChunkedReader::new(&mut self.socket, &mut http_trailers))),
            None => Box::new((&mut self.socket).take(content_len)),
        };
        let mut aws_trailers = FieldMap::new();
        let mut payload: Box<dyn Read> = match aws_chunked_len {
            Some(_) => Box::new(ChunkedReader::new(&mut http_body, &mut aws_trailers)),
            None => Box::new(&mut http_body),
        };
        let mut hasher = crc32fast::Hasher::new();
        let mut payload_len = 0;
        let mut payload_bytes = Vec::new();
        while let read_len @ 1.. = payload.read(&mut self.read_buffer)? {
            let chunk = &self.read_buffer[..read_len];
            hasher.update(chunk);
            payload_len += read_len as u64;
            if !discards_bytes {
                payload_bytes.extend_from_slice(chunk);
            }
            on_transfer(read_len);
        }
        drop(payload);
        io::copy(&mut http_body, &mut io::sink())?;
        if payload_len < declared_len {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        request.headers.append(&mut aws_trailers);
        let chunks = (!discards_bytes).then(|| vec![payload_bytes.into()]);
        request.body = Blob { len: payload_len, crc32: hasher.finalize(), chunks };
        Ok(())
    }

    /// Sends `response`, and calls `on_transfer` with the length of each chunk of its body.
    ///
    /// After `max_body_len` bytes of the body it returns an error, so that the caller closes the connection.
    pub fn write_response(
        &mut self,
        request: &Request,
        response: Response,
        max_body_len: Option<u64>,
        mut on_transfer: impl FnMut(usize),
    ) -> io::Result<()> {
        let mut head = format!("HTTP/1.1 {} S3\r\ncontent-length: {}\r\n", response.status, response.body.len);
        head += &format!("date: {}\r\n", format_http_date(Utc::now()));
        for (name, value) in &response.headers {
            head += &format!("{name}: {value}\r\n");
        }
        let socket = self.socket.get_mut();
        socket.write_all((head + "\r\n").as_bytes())?;
        if request.method == "HEAD" {
            return Ok(());
        }
        let mut remaining_len = max_body_len.unwrap_or(u64::MAX);
        for chunk in response.body.chunks.iter().flatten().flat_map(|chunk| chunk.chunks(TRANSFER_CHUNK_LEN)) {
            let chunk = &chunk[..remaining_len.min(chunk.len() as u64) as usize];
            on_transfer(chunk.len());
            socket.write_all(chunk)?;
            remaining_len -= chunk.len() as u64;
            if remaining_len == 0 {
                return Err(io::ErrorKind::ConnectionReset.into());
            }
        }
        Ok(())
    }
}

/// Decodes the framing that `Transfer-Encoding: chunked` and `aws-chunked` share.
struct ChunkedReader<'a, R> {
    inner: R,
    remaining_chunk_len: u64,
    is_finished: bool,
    trailers: &'a mut FieldMap,
}

impl<'a, R: BufRead> ChunkedReader<'a, R> {
    fn new(inner: R, trailers: &'a mut FieldMap) -> Self {
        Self { inner, remaining_chunk_len: 0, is_finished: false, trailers }
    }

    fn read_trimmed_line(&mut self) -> io::Result<Option<String>> {
        let mut line = String::new();
        Ok((self.inner.read_line(&mut line)? > 0).then(|| line.trim().to_owned()))
    }

    fn read_trailers(&mut self) -> io::Result<()> {
        while let Some((name, value)) = self.read_trimmed_line()?.as_deref().and_then(|line| line.split_once(':')) {
            self.trailers.insert(name.to_lowercase(), value.trim().into());
        }
        Ok(())
    }
}

impl<R: BufRead> Read for ChunkedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.remaining_chunk_len == 0 && !self.is_finished {
            let line = self.read_trimmed_line()?.ok_or(io::ErrorKind::UnexpectedEof)?;
            // An empty line terminates the previous chunk's data.
            if line.is_empty() {
                continue;
            }
            let size_field = line.split(';').next().unwrap_or_default();
            self.remaining_chunk_len = u64::from_str_radix(size_field, 16).map_err(io::Error::other)?;
            if self.remaining_chunk_len == 0 {
                self.is_finished = true;
                self.read_trailers()?;
            }
        }
        let read_len = (&mut self.inner).take(self.remaining_chunk_len).read(buffer)?;
        if read_len == 0 && self.remaining_chunk_len > 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.remaining_chunk_len -= read_len as u64;
        Ok(read_len)
    }
}
