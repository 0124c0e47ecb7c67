// A path is cut at its start, since its end says the most.
export const Name = ({ text, isPath }: { text: string; isPath?: boolean }) => (
  <td class={isPath ? "long ending" : "long"} title={text}>
    <bdi dir="ltr">{text}</bdi>
  </td>
);
