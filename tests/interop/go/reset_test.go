package interop

import (
	"encoding/binary"
	"encoding/json"
	"io"
	"net"
	"slices"
	"testing"
	"time"
)

const (
	queryConsumerOffset = 14
	resetOffset         = 222
)

func TestResetOnline(t *testing.T) {
	f := begin(t, 2)
	texts := numbered("reset", 6)
	f.spread(f.producer(), 2, texts)
	box := f.consume()
	box.awaitExactly(texts...)
	for _, queue := range []string{"0", "1"} {
		f.await("a commit on queue "+queue, func() (any, bool) {
			reply := f.ask(queryConsumerOffset, map[string]string{"consumerGroup": f.group, "topic": f.topic, "queueId": queue})
			return reply, reply.Fields["offset"] == "3"
		})
	}
	reply := f.ask(resetOffset, map[string]string{"group": f.group, "topic": f.topic, "timestamp": "1", "isForce": "true"})
	f.equal("the answer to a reset ("+reply.Remark+")", 0, reply.Code)
	f.await("a second delivery of each message", func() (any, bool) {
		return box.texts(), !slices.ContainsFunc(texts, func(text string) bool { return len(box.of(text)) < 2 })
	})
}

type header struct {
	Code   int               `json:"code"`
	Remark string            `json:"remark,omitempty"`
	Fields map[string]string `json:"extFields"`
}

// ask sends the broker a request that the client's admin API lacks, as mqadmin would.
func (f *fixture) ask(code int, fields map[string]string) (reply header) {
	f.Helper()
	request, err := json.Marshal(header{Code: code, Fields: fields})
	f.must(err)
	connection, err := net.Dial("tcp", brokerAddr)
	f.must(err)
	defer connection.Close()
	f.must(connection.SetDeadline(time.Now().Add(patience)))
	lengths := [2]uint32{uint32(4 + len(request)), uint32(len(request))}
	f.must(binary.Write(connection, binary.BigEndian, lengths))
	_, err = connection.Write(request)
	f.must(err)
	f.must(binary.Read(connection, binary.BigEndian, &lengths))
	f.must(json.NewDecoder(io.LimitReader(connection, int64(lengths[1]))).Decode(&reply))
	return reply
}
