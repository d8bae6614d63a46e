package interop

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"testing"
	"time"

	rocketmq "github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
)

// memberTopicVariable turns this binary into a consumer that can be killed.
const memberTopicVariable = "INTEROP_MEMBER_TOPIC"

// runMember prints each body that it gets, until its parent ends.
func runMember(topic string) {
	client, err := rocketmq.NewPushConsumer(consumerOptions(groupOf(topic))...)
	if err == nil {
		err = client.Subscribe(topic, consumer.MessageSelector{},
			func(_ context.Context, messages ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
				fmt.Printf("%s\n", messages[0].Body)
				return consumer.ConsumeSuccess, nil
			})
	}
	if err == nil {
		err = client.Start()
	}
	if err != nil {
		log.Fatal(err)
	}
	io.Copy(io.Discard, os.Stdin)
}

func (f *fixture) spawnMember() (*exec.Cmd, *inbox) {
	member := exec.CommandContext(f.Context(), os.Args[0])
	member.Env = append(os.Environ(), memberTopicVariable+"="+f.topic)
	member.Stderr = os.Stderr
	_, err := member.StdinPipe()
	f.must(err)
	output, err := member.StdoutPipe()
	f.must(err)
	f.must(member.Start())
	box := &inbox{f: f}
	go func() {
		for lines := bufio.NewScanner(output); lines.Scan(); {
			box.add(&primitive.MessageExt{Message: primitive.Message{Body: []byte(lines.Text())}})
		}
	}()
	return member, box
}

func TestRebalance(t *testing.T) {
	f := begin(t, 4)
	client, survivor := f.producer(), f.consume()
	f.spread(client, 4, numbered("alone", 4))
	survivor.awaitExactly(numbered("alone", 4)...)

	member, joiner := f.spawnMember()
	f.await("each member to have two queues", func() (any, bool) {
		round := numbered(unique("round"), 4)
		f.spread(client, 4, round)
		f.await("a member to get each message", func() (any, bool) {
			missing := without(without(round, survivor.texts()), joiner.texts())
			return missing, len(missing) == 0
		})
		missed := [2]int{len(without(round, survivor.texts())), len(without(round, joiner.texts()))}
		return missed, missed == [2]int{2, 2}
	})

	f.must(member.Process.Kill())
	member.Wait()
	f.spread(client, 4, numbered("bereft", 4))
	survivor.awaitAll(numbered("bereft", 4)...)
}

// The broker is stopped, and later killed, under clients that keep running.
func TestRestart(t *testing.T) {
	f := begin(t, 4)
	client, box := f.producer(), f.consume()
	acknowledged, attempts := map[string]string{}, 0
	// Sends until this many were acknowledged after the event.
	sendPast := func(event <-chan struct{}, count int) {
		for deadline := time.Now().Add(3 * patience); count > 0; time.Sleep(20 * time.Millisecond) {
			attempts++
			text := fmt.Sprint("load-", attempts)
			result, err := client.SendSync(background, f.message(attempts%4, text))
			if err != nil {
				if time.Now().After(deadline) {
					f.Fatal(err)
				}
				continue
			}
			acknowledged[text] = place(attempts%4, result.QueueOffset)
			select {
			case <-event:
				count--
			default:
			}
		}
	}
	started := make(chan struct{})
	close(started)
	sendPast(started, 20)
	box.awaitFirst("load-1")
	for _, signal := range []string{"SIGTERM", "SIGKILL"} {
		restarted := make(chan struct{})
		go func() {
			fmt.Println("=== RESTART", signal)
			fmt.Scanln()
			close(restarted)
		}()
		sendPast(restarted, 20)
	}
	fresh := (&fixture{t, f.topic, unique("fresh")}).consume()
	for text, where := range acknowledged {
		box.awaitAll(text)
		got := fresh.awaitFirst(text)
		f.equal("the place of "+text, where, place(got.Queue.QueueId, got.QueueOffset))
	}
}
